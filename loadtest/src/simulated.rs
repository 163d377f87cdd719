//! Workers that have real certificates and speak the real protocol, and run no VMs. A task's output
//! is the digest of its input, so each result can be checked.
//!
//! The line `hold` on stdin makes them finish nothing until the line `go`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_proto::fleet::{Attempt, Credentials, Ended, Hello, Orders, Pools, Report, Token};
use mayfly_proto::id;
use mayfly_proto::membership::Member;
use mayfly_proto::types::{
    Exit, Isolation, Outputs, Payload, Pool, Resources, Role, Spec, WorkerInfo,
};
use mayfly_worker::link::{self, News, Subordinate};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::watch;

pub const SLOTS: u32 = 64;

#[derive(clap::Args)]
pub struct Args {
    token: String,
    name: String,
    count: usize,
    task_ms: u64,
}

struct Worker {
    news: News,
    kind: Spec,
    /// With the output, once it has ended.
    held: Mutex<HashMap<Attempt, Option<Bytes>>>,
    task_time: Duration,
    on_hold: watch::Receiver<bool>,
}

pub async fn main(Args { token, name, count, task_ms }: &Args) -> Result<()> {
    let (token, (hold, on_hold)) = (Token::from_text(token)?, watch::channel(false));
    let start = async |number| {
        let mut credentials =
            Credentials::new(token.authority.clone(), &format!("{name}-{number}").parse()?)?;
        credentials.join(&token, Role::Worker, "").await?;
        let (news, held, task_time) =
            (News::default(), Mutex::default(), Duration::from_millis(*task_ms));
        let worker = Worker {
            news,
            kind: Spec::default().resolved()?,
            held,
            task_time,
            on_hold: on_hold.clone(),
        };
        tokio::spawn(link::run(Arc::new(worker), Member::new(None, credentials)?));
        anyhow::Ok(())
    };
    stream::iter(0..*count).map(Ok).try_for_each_concurrent(32, &start).await?;
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        hold.send_replace(line == "hold");
    }
    Ok(())
}

fn ended(attempt: Attempt, output: Bytes) -> Ended {
    let outputs = Some(Outputs {
        stdout: Some(Payload { data: output, blob: String::new() }),
        ..Outputs::default()
    });
    Ended {
        attempt: Some(attempt),
        exit: Some(Exit::with_code(0)),
        warm: true,
        outputs,
        ..Ended::default()
    }
}

impl Worker {
    fn pools(&self) -> Option<Pools> {
        let pools = vec![Pool { spec: Some(self.kind.clone()), ready: SLOTS }];
        Some(Pools { pools, ..Pools::default() })
    }

    fn finish(&self, tasks: Vec<(Attempt, Bytes)>) {
        let mut held = self.held.lock();
        self.news.post(|report| {
            report.pools = self.pools();
            for (attempt, output) in tasks {
                if let Some(slot) = held.get_mut(&attempt) {
                    *slot = Some(output.clone());
                    report.ended.push(ended(attempt, output));
                }
            }
        });
    }
}

impl Subordinate for Worker {
    fn news(&self) -> &News {
        &self.news
    }

    fn hello(&self) -> Report {
        let slots = u64::from(SLOTS);
        let capacity = Some(Resources {
            cpus: SLOTS,
            memory_mib: slots * self.kind.memory_mib,
            disk_mib: slots * self.kind.disk_mib,
        });
        let info = WorkerInfo {
            capacity,
            largest: capacity,
            isolation: Isolation::Firecracker.into(),
            kernel: "6.12.0+simulated-cloud-amd64".into(),
            templates: vec![self.kind.template.clone()],
            has_egress: true,
            ..WorkerInfo::default()
        };
        let held = self.held.lock();
        let hello = Hello {
            info: Some(info),
            incarnation: std::process::id().to_string(),
            held: held.keys().cloned().collect(),
        };
        let ended = held
            .iter()
            .filter_map(|(attempt, output)| Some(ended(attempt.clone(), output.clone()?)))
            .collect();
        Report { hello: Some(hello), pools: self.pools(), ended, ..Report::default() }
    }

    fn obey(self: &Arc<Self>, orders: Orders) {
        let (mut held, mut started) = (self.held.lock(), Vec::with_capacity(orders.assign.len()));
        orders.forget.iter().for_each(|attempt| drop(held.remove(attempt)));
        for assignment in orders.assign {
            let attempt = assignment.attempt.unwrap_or_default();
            if !held.contains_key(&attempt) {
                held.insert(attempt.clone(), None);
                let input =
                    assignment.inputs.and_then(|inputs| inputs.stdin).unwrap_or_default().data;
                started.push((attempt, id::digest(input).into()));
            }
        }
        drop(held);
        if started.is_empty() {
            return;
        }
        if self.task_time.is_zero() && !*self.on_hold.borrow() {
            return self.finish(started);
        }
        let worker = Arc::clone(self);
        tokio::spawn(async move {
            tokio::time::sleep(worker.task_time).await;
            drop(worker.on_hold.clone().wait_for(|on_hold| !on_hold).await);
            worker.finish(started);
        });
    }
}
