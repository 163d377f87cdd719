//! `mayfly doctor`: says whether this host can run VMs, and how to make it fit for production.
//! It changes nothing.

mod finding;
mod host;
mod needs;
mod production;

use std::io::{self, Write};
use std::process::ExitCode;

use finding::{Finding, Status};
use host::Host;

#[derive(clap::Args)]
pub struct Args {
    /// Print the findings as a JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let host = Host::probe();
    let mut findings = needs::check(&host);
    findings.extend(production::check(&host));

    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&findings)?)?;
    } else {
        report(&mut out, &findings)?;
    }
    Ok(if count(&findings, Status::Fail) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn count(findings: &[Finding], status: Status) -> usize {
    findings.iter().filter(|finding| finding.status == status).count()
}

fn report(out: &mut impl Write, findings: &[Finding]) -> io::Result<()> {
    let width = findings.iter().map(|finding| finding.check.len()).max().unwrap_or(0);
    for Finding { check, status, detail, fix } in findings {
        writeln!(out, "{:8} {check:width$}  {detail}", status.name())?;
        if let Some(fix) = fix {
            writeln!(out, "{:8} {:width$}  fix: {fix}", "", "")?;
        }
    }
    match (count(findings, Status::Fail), count(findings, Status::Warn)) {
        (0, 0) => writeln!(out, "\nThis host can run VMs."),
        (0, _) => writeln!(out, "\nThis host can run VMs. See to the warnings before production."),
        _ => writeln!(out, "\nThis host cannot run VMs until each failure is fixed."),
    }
}
