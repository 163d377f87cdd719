//! Three Nomad servers on loopback with default settings, one of which also runs work with no
//! sandbox. Nomad probes its surroundings, so it runs only in a namespace with no route out.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mayfly_worker::host::find_program;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use crate::cluster::{REPLICAS, until};
use crate::network;
use crate::pools::SETTLE;
use crate::process::Process;
use crate::samples::Samples;

const HTTP: usize = 7400;
const RPC: usize = 7500;
const GOSSIP: usize = 7600;
const CLOUDS: &str = "env_aws,env_azure,env_digitalocean,env_gce";
const START_LIMIT: Duration = Duration::from_secs(60);

pub struct Nomad {
    http: reqwest::Client,
    _agents: Vec<Process>,
    _dir: TempDir,
}

impl Nomad {
    /// From submitting a job to its process calling back. `None` if Nomad is not installed.
    pub async fn time_starts(count: u16) -> Result<Option<Samples>> {
        let Some(nomad) = Self::start().await? else {
            eprintln!("nomad is not on PATH, so the time to a process has no baseline");
            return Ok(None);
        };
        let (listener, mut samples) = (TcpListener::bind("127.0.0.1:0").await?, Samples::default());
        let script = format!(": >/dev/tcp/127.0.0.1/{}", listener.local_addr()?.port());
        for number in 0..=count {
            let task = json!({
                "Name": "call", "Driver": "raw_exec", "Resources": {"CPU": 1, "MemoryMB": 32},
                "Config": {"command": "/bin/bash", "args": ["-c", script]},
            });
            let groups = json!([{"Name": "one", "Tasks": [task]}]);
            let job = json!({"ID": format!("job-{number}"), "Type": "batch", "TaskGroups": groups});
            let (request, began) = (nomad.http.post(url("jobs")), Instant::now());
            request.json(&json!({"Job": job})).send().await?.error_for_status()?;
            timeout(START_LIMIT, listener.accept()).await.context("Nomad ran nothing")??;
            samples.extend((number > 0).then(|| began.elapsed()));
            sleep(3 * SETTLE).await;
        }
        Ok(Some(samples))
    }

    async fn start() -> Result<Option<Self>> {
        let (Some(program), dir) = (find_program("nomad"), crate::scratch()?) else {
            return Ok(None);
        };
        network::require_isolation()?;
        let start = |number: usize| {
            let config = json!({
                "name": format!("n{number}"),
                "data_dir": dir.path().join(number.to_string()),
                "bind_addr": "127.0.0.1",
                "advertise": {"http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1"},
                "ports": {"http": HTTP + number, "rpc": RPC + number, "serf": GOSSIP + number},
                "disable_update_check": true,
                "server": {
                    "enabled": true,
                    "bootstrap_expect": REPLICAS,
                    "server_join": {"retry_join": [format!("127.0.0.1:{GOSSIP}")], "retry_interval": "1s"},
                },
                "client": {"enabled": number == 0, "network_interface": "lo", "options": {"fingerprint.denylist": CLOUDS}},
                "plugin": {"raw_exec": {"config": {"enabled": true}}},
            });
            let file = dir.path().join(format!("{number}.json"));
            fs::write(&file, config.to_string())?;
            let mut agent = Command::new(&program);
            Process::spawn(agent.args(["agent", "-config"]).arg(file).stdout(Stdio::null()))
        };
        let agents = (0..REPLICAS).map(start).collect::<Result<_>>()?;
        let http = reqwest::Client::builder().no_proxy().build()?;
        until("Nomad has a node", async || {
            let nodes = async { http.get(url("nodes")).send().await?.json::<Value>().await };
            Ok(nodes.await.is_ok_and(|nodes| nodes[0]["Status"] == "ready"))
        })
        .await?;
        Ok(Some(Self { http, _agents: agents, _dir: dir }))
    }
}

fn url(path: &str) -> String {
    format!("http://127.0.0.1:{HTTP}/v1/{path}")
}
