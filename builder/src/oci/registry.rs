//! Pulls from one repository of a registry.
//!
//! ```text
//! GET ─► 401 ─► answer the challenge ─► GET again ─► 401 ─► the same, with MAYFLY_REGISTRY_AUTH
//! ```

use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use regex::Regex;
use reqwest::header::{ACCEPT, AUTHORIZATION, WWW_AUTHENTICATE};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::credentials::Login;
use super::reference::{DOCKER_HUB, Reference};
use super::transport::{Busy, Transport, hide_url, is_loopback};
use super::{Delegated, Digest, MAX_JSON_BYTES, manifest};
use crate::off_thread;

const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);

pub struct Registry {
    transport: Transport,
    /// Ends with the repository.
    base: Url,
    reference: Reference,
    delegated: Option<Delegated>,
    authorization: Mutex<Option<String>>,
}

impl Registry {
    pub async fn connect(reference: &Reference, delegated: Option<Delegated>) -> Result<Self> {
        let Reference { registry, repository, .. } = reference;
        let host = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
        let url = |scheme| Url::parse(&format!("{scheme}://{host}/v2/{repository}/"));
        let mut base = url("https")?;
        let transport = Transport::new(&base, delegated.as_ref().map(|pull| pull.guard.clone()))?;
        if is_loopback(&base)
            && let Err(error) = transport.send(Method::GET, base.join("/v2/")?, |bare| bare).await
            && error.is::<Busy>()
        {
            base = url("http")?;
        }
        let (reference, authorization) = (reference.clone(), Mutex::default());
        Ok(Self { transport, base, reference, delegated, authorization })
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
            self.transport.send(Method::GET, url.clone(), |request| {
                authorization
                    .into_iter()
                    .fold(request, |request, value| request.header(AUTHORIZATION, value))
                    .header(ACCEPT, manifest::MEDIA_TYPES)
            })
        };
        let known = self.authorization.lock().await.clone();
        let mut response = send(known).await?;
        // Another host that a redirect led to is given no login.
        if response.status() != StatusCode::UNAUTHORIZED || response.url().origin() != url.origin()
        {
            return self.accepted(response).await;
        }
        let challenge =
            response.headers().get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
        let challenge = challenge.unwrap_or_default().to_owned();
        for login in self.logins().await? {
            let Some(authorization) = self.answer(&challenge, login.as_ref()).await? else {
                continue;
            };
            response = send(Some(authorization.clone())).await?;
            if !is_denial(&response) {
                *self.authorization.lock().await = Some(authorization);
                break;
            }
        }
        self.accepted(response).await
    }

    /// In the order in which they are tried. `None` is an anonymous caller.
    async fn logins(&self) -> Result<Vec<Option<Login>>> {
        if let Some(Delegated { login, .. }) = &self.delegated {
            return Ok(vec![login.clone()]);
        }
        let registry = self.reference.registry.clone();
        let stored = off_thread(move || Login::from_docker(&registry)).await?;
        Ok([stored].into_iter().chain(Login::from_env()?.map(Some)).collect())
    }

    async fn accepted(&self, response: Response) -> Result<Response> {
        let (status, is_denial) = (response.status(), is_denial(&response));
        if status.is_success() {
            return Ok(response);
        }
        let body = json_bytes(response).await.unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let said = body["errors"][0]["message"].as_str().map(|said| format!(" ({said:.300})"));
        let answer = format!("the registry answered {status}{}", said.unwrap_or_default());
        let login_advice = match self.delegated {
            Some(_) => "the username and password",
            None => "log in with `docker login` or MAYFLY_REGISTRY_AUTH=USER:PASSWORD",
        };
        match status {
            _ if is_denial => bail!("{answer}; check the name, and {login_advice}"),
            StatusCode::NOT_FOUND => bail!("{answer}; check the name and the tag"),
            _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                bail!(Busy(answer))
            }
            _ => bail!(answer),
        }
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
        let scope = format!("repository:{}:pull", self.reference.repository);
        let mut fields = vec![("scope", &*scope)];
        fields.extend(parameters.get("service").map(|service| ("service", &**service)));
        let refresh_token = login.and_then(Login::refresh_token);
        let method = if refresh_token.is_some() { Method::POST } else { Method::GET };
        let complete = |request: RequestBuilder| match (refresh_token, login) {
            (Some(token), _) => {
                fields.extend([
                    ("grant_type", "refresh_token"),
                    ("refresh_token", token),
                    ("client_id", "mayfly"),
                ]);
                request.form(&fields)
            }
            (_, Some(login)) => {
                request.query(&fields).basic_auth(&login.user, Some(&login.password))
            }
            _ => request.query(&fields),
        };
        let response = self.transport.send(method, realm, complete).await;
        let response = response.context("can't get a token")?;
        if is_denial(&response) {
            return Ok(None);
        }
        let reply = json_bytes(self.accepted(response).await.context("can't get a token")?).await?;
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

fn is_denial(response: &Response) -> bool {
    matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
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
}
