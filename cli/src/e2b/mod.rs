//! `mayfly e2b`: what E2B's SDKs need in order to use this fleet.

mod interpreter;

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::{Context, Result};
use mayfly_client::{Client, Config};
use mayfly_gateway::e2b_key;
use tonic::transport::Uri;

use crate::{connect, terminal};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// Print `export` lines that point the SDKs at MAYFLY_URL, with MAYFLY_API_KEY
    Env,
    /// Build the template `code-interpreter-v1`, which `run_code` needs
    Interpreter(interpreter::Args),
}

pub async fn run(action: Action) -> Result<ExitCode> {
    match action {
        Action::Env => {
            let config = connect::config()?;
            // It refuses a URL over which the key would travel in clear.
            Client::new(&config)?;
            terminal::print_line(exports(&config)?.trim_end())?;
        }
        Action::Interpreter(args) => args.run().await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Every variable is set, since an SDK that lacks one turns to E2B's cloud. They take only one
/// replica, which is the first.
pub fn exports(Config { urls, key, .. }: &Config) -> Result<String> {
    let first = urls.split(',').next().unwrap_or_default().trim();
    let unusable = || format!("can't use the URL {first:?}: write it as https://HOST:PORT");
    let uri: Uri = first.parse().with_context(unusable)?;
    let is_plain = |host: &&str| host.chars().all(|c| c.is_alphanumeric() || "-_.:[]".contains(c));
    let (scheme, host) = uri.scheme().zip(uri.host().filter(is_plain)).with_context(unusable)?;
    let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
    let is_loopback =
        host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let domain = if is_loopback { "localhost" } else { host.strip_prefix("api.").unwrap_or(host) };
    let url = format!("{scheme}://{host}{port}");
    let variables = [
        ("API_KEY", &e2b_key(key.trim())),
        ("API_URL", &url),
        ("SANDBOX_URL", &url),
        ("VOLUME_API_URL", &url),
        ("DOMAIN", &format!("{domain}{port}")),
    ];
    Ok(variables.map(|(name, value)| format!("export E2B_{name}={value}\n")).concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_domain_is_under_the_first_replicas_name() {
        let lines = |urls| exports(&Config::new(urls, "mf_1"));
        let local = lines("http://127.0.0.1:7070/, http://127.0.0.1:7071").unwrap();
        assert!(local.contains("E2B_SANDBOX_URL=http://127.0.0.1:7070\n"), "{local}");
        assert!(local.ends_with("E2B_DOMAIN=localhost:7070\n"), "{local}");
        assert!(lines("https://api.fleet.test").unwrap().ends_with("E2B_DOMAIN=fleet.test\n"));
        assert!(lines("https://a;b").is_err());
    }
}
