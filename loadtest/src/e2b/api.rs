//! The SDK's requests, without the SDK, so that only the server's cost counts.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes};
use mayfly_client::Config;
use mayfly_proto::id::SandboxId;
use reqwest::{Certificate, RequestBuilder};
use serde_json::{Value, json};

use super::LIFETIME;
use crate::timed::Job;

const STDIN_FILE: &str = "/tmp/stdin";

pub struct Api {
    http: reqwest::Client,
    url: String,
    key: String,
}

pub struct Sandbox<'a> {
    api: &'a Api,
    pub id: SandboxId,
    token: String,
}

impl Api {
    pub fn new(config: &Config) -> Result<Self> {
        let url = config.urls.split(',').next().unwrap_or_default().to_owned();
        let mut http = reqwest::Client::builder().no_proxy();
        if let Some(file) = &config.authority {
            http = http.tls_certs_only(Certificate::from_pem_bundle(&std::fs::read(file)?)?);
        }
        Ok(Self { http: http.build()?, url, key: config.key.trim().into() })
    }

    fn post(&self, path: &str) -> RequestBuilder {
        self.http.post(format!("{}/{path}", self.url))
    }

    pub async fn create(&self) -> Result<Sandbox<'_>> {
        let request = self.post("v2/sandboxes").header("X-API-Key", &self.key);
        let request = request.json(&json!({"templateID": "base", "timeout": LIFETIME.as_secs()}));
        let made: Value = request.send().await?.json().await?;
        let field =
            |name| made[name].as_str().with_context(|| format!("no sandbox was made: {made}"));
        Ok(Sandbox {
            api: self,
            id: field("sandboxID")?.parse()?,
            token: field("envdAccessToken")?.into(),
        })
    }
}

impl Sandbox<'_> {
    async fn call(&self, path: &str, content_type: &str, body: Bytes) -> Result<Bytes> {
        let request = self
            .api
            .post(path)
            .header("Content-Type", content_type)
            .header("E2b-Sandbox-Id", self.id.to_string())
            .header("E2b-Sandbox-Port", "49983")
            .header("X-Access-Token", &self.token);
        Ok(request.body(body).send().await?.error_for_status()?.bytes().await?)
    }

    /// A job's input goes in as a file, as the SDK's users send it, and is the last argument.
    pub async fn run(&self, job: &Job) -> Result<()> {
        let mut args = job.argv[1..].to_vec();
        if !job.stdin.is_empty() {
            let path = format!("files?path={STDIN_FILE}");
            self.call(&path, "application/octet-stream", job.stdin.clone()).await?;
            args.push(STDIN_FILE);
        }
        let start =
            json!({"process": {"cmd": job.argv[0], "args": args}, "stdin": false}).to_string();
        let envelope =
            [&[0][..], &u32::try_from(start.len())?.to_be_bytes(), start.as_bytes()].concat();
        let mut envelopes =
            self.call("process.Process/Start", "application/connect+json", envelope.into()).await?;

        let (mut stdout, mut end) = (Vec::new(), Value::Null);
        while let Ok(_flags) = envelopes.try_get_u8() {
            let length = envelopes.try_get_u32()? as usize;
            ensure!(length <= envelopes.len(), "an event was cut short");
            let message: Value = serde_json::from_slice(&envelopes.split_to(length))?;
            ensure!(message["error"].is_null(), "a command was refused: {message}");
            let event = &message["event"];
            if let Some(data) = event["data"]["stdout"].as_str() {
                BASE64_STANDARD.decode_vec(data, &mut stdout)?;
            } else if event["end"].is_object() {
                end = event["end"].clone();
            }
        }
        let has_succeeded = end["exited"] == true && end["exitCode"].as_i64().unwrap_or(0) == 0;
        ensure!(has_succeeded && stdout == job.stdout, "a command went wrong: {end}");
        Ok(())
    }
}
