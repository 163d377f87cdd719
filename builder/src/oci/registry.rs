//! Pulls from one repository of a registry.
//!
//! ```text
//! GET ─► 401 ─► answer the challenge ─► GET again ─► 401 ─► the same, with MAYFLY_REGISTRY_AUTH
//! ```

use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use regex::Regex;
use reqwest::header::{ACCEPT, AUTHORIZATION, WWW_AUTHENTICATE};
use reqwest::{Client, Response, StatusCode, Url, redirect};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::credentials::Login;
use super::reference::{DOCKER_HUB, Reference};
use super::{Digest, MAX_JSON_BYTES, manifest};
use crate::off_thread;

const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;

pub struct Registry {
    http: Client,
    /// Ends with the repository.
    base: Url,
    reference: Reference,
    authorization: Mutex<Option<String>>,
}

/// A failure that may pass.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Busy(String);

impl Registry {
    pub async fn connect(reference: &Reference) -> Result<Self> {
        let Reference { registry, repository, .. } = reference;
        let host = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
        let url = |scheme| Url::parse(&format!("{scheme}://{host}/v2/{repository}/"));
        let mut base = url("https")?;
        let is_local = is_loopback(&base);
        let redirects =
            redirect::Policy::custom(move |next| match check_private(next.url(), is_local) {
                Err(error) => next.error(error),
                Ok(()) if next.previous().len() > MAX_REDIRECTS => next.error("too many redirects"),
                Ok(()) => next.follow(),
            });
        let mut http = Client::builder()
            .user_agent(concat!("mayfly/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(PATIENCE / 4)
            .read_timeout(PATIENCE)
            .redirect(redirects);
        if is_local {
            http = http.no_proxy();
        }
        let http = http.build().context("can't set up TLS; check SSL_CERT_FILE")?;
        if is_local
            && let Err(error) = http.get(base.join("/v2/")?).send().await
            && !format!("{error:?}").contains("InvalidCertificate")
        {
            base = url("http")?;
        }
        Ok(Self { http, base, reference: reference.clone(), authorization: Mutex::default() })
    }

    pub async fn manifest(&self, version: &str) -> Result<Vec<u8>> {
        let path = &format!("manifests/{version}");
        patiently(|| async move { json_bytes(self.get(path).await?).await }).await
    }

    /// Overwrites `file`. The caller checks the digest.
    pub async fn blob(&self, digest: &Digest, size: u64, mut file: &File) -> Result<()> {
        patiently(|| async move {
            let response = self.get(&format!("blobs/{digest}")).await?;
            file.rewind().and_then(|()| file.set_len(0))?;
            save(response, size, file).await
        })
        .await
    }

    async fn get(&self, path: &str) -> Result<Response> {
        let url = self.base.join(path)?;
        let send = |authorization: Option<String>| {
            let request = self.http.get(url.clone()).header(ACCEPT, manifest::MEDIA_TYPES);
            authorization
                .into_iter()
                .fold(request, |request, value| request.header(AUTHORIZATION, value))
                .send()
        };
        let known = self.authorization.lock().await.clone();
        let mut response = send(known).await.map_err(hide_url)?;
        // Another host that a redirect led to is given no login.
        if response.status() != StatusCode::UNAUTHORIZED || response.url().origin() != url.origin()
        {
            return accepted(response).await;
        }
        let challenge =
            response.headers().get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
        let challenge = challenge.unwrap_or_default().to_owned();
        let registry = self.reference.registry.clone();
        let stored = off_thread(move || Login::from_docker(&registry)).await?;
        for login in [stored].into_iter().chain(Login::from_env()?.map(Some)) {
            let Some(authorization) = self.answer(&challenge, login.as_ref()).await? else {
                continue;
            };
            response = send(Some(authorization.clone())).await.map_err(hide_url)?;
            if !is_denial(&response) {
                *self.authorization.lock().await = Some(authorization);
                break;
            }
        }
        accepted(response).await
    }

    /// A value for `Authorization`, unless this login has earned none.
    async fn answer(&self, challenge: &str, login: Option<&Login>) -> Result<Option<String>> {
        let (scheme, parameters) = parse_challenge(challenge);
        if scheme != "bearer" {
            let encoded = |login: &Login| {
                BASE64_STANDARD.encode(format!("{}:{}", login.user, login.password))
            };
            return Ok(login.map(|login| format!("Basic {}", encoded(login))));
        }
        let realm = parameters.get("realm").and_then(|realm| Url::parse(realm).ok());
        let realm =
            realm.context("the registry asks for a token, and does not say where to get one")?;
        check_private(&realm, is_loopback(&self.base))?;
        let scope = format!("repository:{}:pull", self.reference.repository);
        let mut fields = vec![("scope", &*scope)];
        fields.extend(parameters.get("service").map(|service| ("service", &**service)));
        let request = match login {
            Some(login) if let Some(token) = login.refresh_token() => {
                fields.extend([
                    ("grant_type", "refresh_token"),
                    ("refresh_token", token),
                    ("client_id", "mayfly"),
                ]);
                self.http.post(realm).form(&fields)
            }
            Some(login) => {
                self.http.get(realm).query(&fields).basic_auth(&login.user, Some(&login.password))
            }
            None => self.http.get(realm).query(&fields),
        };
        let response = request.send().await.map_err(hide_url).context("can't get a token")?;
        if is_denial(&response) {
            return Ok(None);
        }
        let reply = json_bytes(accepted(response).await.context("can't get a token")?).await?;
        let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
        let token = ["token", "access_token"]
            .iter()
            .find_map(|key| reply[key].as_str().filter(|token| !token.is_empty()));
        Ok(Some(format!("Bearer {}", token.context("the registry's token service gave no token")?)))
    }
}

async fn patiently<T, Attempt: Future<Output = Result<T>>>(
    attempt: impl Fn() -> Attempt,
) -> Result<T> {
    for failures in 0..ATTEMPTS - 1 {
        match attempt().await {
            Err(error) if error.is::<Busy>() => sleep(FIRST_PAUSE * 2u32.pow(failures)).await,
            outcome => return outcome,
        }
    }
    attempt().await
}

/// The URL of a redirect holds a signature.
fn hide_url(error: reqwest::Error) -> anyhow::Error {
    let host = error.url().and_then(Url::host_str).unwrap_or("the registry").to_owned();
    let is_final = error.is_redirect();
    let cause = anyhow::Error::new(error.without_url()).root_cause().to_string();
    let message = format!("can't read from {host}: {cause}");
    if cause.contains("certificate") {
        return anyhow::anyhow!("{message}; SSL_CERT_FILE names a private authority");
    }
    if is_final { anyhow::anyhow!(message) } else { Busy(message).into() }
}

fn is_denial(response: &Response) -> bool {
    matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
}

async fn accepted(response: Response) -> Result<Response> {
    let (status, is_denial) = (response.status(), is_denial(&response));
    if status.is_success() {
        return Ok(response);
    }
    let body = json_bytes(response).await.unwrap_or_default();
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let said = body["errors"][0]["message"].as_str().map(|said| format!(" ({said:.300})"));
    let answer = format!("the registry answered {status}{}", said.unwrap_or_default());
    match status {
        _ if is_denial => {
            bail!(
                "{answer}; check the name, and log in with `docker login` or MAYFLY_REGISTRY_AUTH=USER:PASSWORD"
            )
        }
        StatusCode::NOT_FOUND => bail!("{answer}; check the name and the tag"),
        _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
            bail!(Busy(answer))
        }
        _ => bail!(answer),
    }
}

async fn json_bytes(response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    save(response, MAX_JSON_BYTES, &mut bytes).await.map(|()| bytes)
}

async fn save(mut response: Response, limit: u64, mut to: impl Write) -> Result<()> {
    let mut received = 0;
    while let Some(chunk) = response.chunk().await.map_err(hide_url)? {
        received += chunk.len() as u64;
        ensure!(received <= limit, "the registry sent more than {limit} bytes");
        to.write_all(&chunk).context("can't keep the download; set TMPDIR to a larger disk")?;
    }
    Ok(())
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Only a registry on this machine may lead to plain HTTP, and only on this machine.
fn check_private(url: &Url, from_loopback: bool) -> Result<()> {
    ensure!(
        url.scheme() == "https" || (from_loopback && is_loopback(url)),
        "the registry leads to {} without TLS",
        url.host_str().unwrap_or_default()
    );
    Ok(())
}

/// The scheme and the parameters' names come in lowercase.
fn parse_challenge(header: &str) -> (String, HashMap<String, String>) {
    let (scheme, rest) = header.split_once(' ').unwrap_or((header, ""));
    let parameter = Regex::new(r#"(?-u:(\w+) *= *)(?:"([^"]*)"|([^, ]*))"#).expect("it is valid");
    let parameters = parameter.captures_iter(rest).map(|found| {
        let (_, [name, value]) = found.extract();
        (name.to_lowercase(), value.into())
    });
    (scheme.to_lowercase(), parameters.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_may_hold_commas_in_quotes() {
        let (scheme, found) =
            parse_challenge(r#"Bearer scope="a:pull,push", Realm="https://t.test/?a=b",service=r"#);
        assert_eq!(
            [&scheme, &found["realm"], &found["service"]],
            ["bearer", "https://t.test/?a=b", "r"]
        );
    }

    #[test]
    fn plain_http_never_leaves_this_machine() {
        let is_fine = |url: &str, local| check_private(&url.parse().unwrap(), local).is_ok();
        assert!(is_fine("https://r.test", false) && is_fine("http://[::1]:5000", true));
        assert!(!is_fine("http://r.test", true) && !is_fine("http://localhost", false));
        assert!(!is_fine("http://127.0.0.1@r.test", true));
    }
}
