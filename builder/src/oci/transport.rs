//! Sends a pull's requests, and follows their redirects one checked hop at a time.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{ACCEPT, LOCATION};
use reqwest::{Client, ClientBuilder, Method, Request, RequestBuilder, Response, Url, redirect};

const PATIENCE: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;
/// A name may have other addresses at each lookup.
const MAX_PINNED: usize = 8;

/// Decides where a pull that is made for someone else may connect.
pub trait Guard: Send + Sync {
    /// The addresses at which a name or an address may be dialled, or why there are none.
    fn admit<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, Result<Vec<Ipv4Addr>>>;
}

/// A failure that may pass.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Busy(pub String);

pub struct Transport {
    /// With a guard, it only drafts requests.
    http: Client,
    guard: Option<Arc<dyn Guard>>,
    /// Each can dial only these addresses, so its open connections lead nowhere else.
    pinned: Mutex<HashMap<BTreeSet<Ipv4Addr>, Client>>,
    from_loopback: bool,
}

impl Transport {
    pub fn new(registry: &Url, guard: Option<Arc<dyn Guard>>) -> Result<Self> {
        let from_loopback = is_loopback(registry);
        let http = client(|http| if from_loopback { http.no_proxy() } else { http })?;
        Ok(Self { http, guard, pinned: Mutex::default(), from_loopback })
    }

    pub async fn send(
        &self,
        method: Method,
        url: Url,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let mut request = complete(self.http.request(method, url)).build().map_err(hide_url)?;
        for _ in 0..=MAX_REDIRECTS {
            let copy = request.try_clone().expect("its body is no stream");
            let response = self.client_for(copy.url()).await?.execute(copy).await;
            let response = response.map_err(hide_url)?;
            let location = response.headers().get(LOCATION).and_then(|to| to.to_str().ok());
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok(response);
            };
            let next = request.url().join(location).context("the registry leads to no URL")?;
            request = redirected(request, next);
        }
        bail!("the registry redirects more than {MAX_REDIRECTS} times")
    }

    async fn client_for(&self, url: &Url) -> Result<Client> {
        check_private(url, self.from_loopback)?;
        let Some(guard) = &self.guard else { return Ok(self.http.clone()) };
        let to = url.host_str().zip(url.port_or_known_default());
        let (host, port) = to.context("the registry leads to no host")?;
        self.pinned_to(guard.admit(host, port).await?)
    }

    /// A second lookup, or a proxy's, could give other addresses than those that were judged.
    fn pinned_to(&self, addresses: Vec<Ipv4Addr>) -> Result<Client> {
        let (mut pinned, key) = (self.pinned.lock(), BTreeSet::from_iter(addresses.clone()));
        if let Some(known) = pinned.get(&key) {
            return Ok(known.clone());
        }
        let new = client(|http| http.no_proxy().dns_resolver(Admitted(addresses)))?;
        if pinned.len() == MAX_PINNED {
            pinned.clear();
        }
        pinned.insert(key, new.clone());
        Ok(new)
    }
}

struct Admitted(Vec<Ipv4Addr>);

impl Resolve for Admitted {
    fn resolve(&self, _: Name) -> Resolving {
        let addresses = self.0.clone().into_iter().map(|address| SocketAddr::from((address, 0)));
        Box::pin(std::future::ready(Ok(Box::new(addresses) as Addrs)))
    }
}

fn client(adjust: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Result<Client> {
    let http = Client::builder()
        .user_agent(concat!("mayfly/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(PATIENCE / 4)
        .read_timeout(PATIENCE)
        .redirect(redirect::Policy::none());
    adjust(http).build().context("can't set up TLS; check SSL_CERT_FILE")
}

/// Another origin is given no login, in a header or in a body.
fn redirected(mut request: Request, to: Url) -> Request {
    if request.url().origin() == to.origin() {
        *request.url_mut() = to;
        return request;
    }
    let mut bare = Request::new(Method::GET, to);
    bare.headers_mut().extend(request.headers_mut().remove(ACCEPT).map(|kinds| (ACCEPT, kinds)));
    bare
}

/// The URL of a redirect holds a signature.
pub fn hide_url(error: reqwest::Error) -> anyhow::Error {
    let host = error.url().and_then(Url::host_str).unwrap_or("the registry").to_owned();
    let cause = anyhow::Error::new(error.without_url()).root_cause().to_string();
    let message = format!("can't read from {host}: {cause}");
    if cause.contains("certificate") {
        return anyhow::anyhow!("{message}; SSL_CERT_FILE names a private authority");
    }
    Busy(message).into()
}

pub fn is_loopback(url: &Url) -> bool {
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

#[cfg(test)]
mod tests {
    use reqwest::header::AUTHORIZATION;

    use super::*;

    #[test]
    fn plain_http_never_leaves_this_machine() {
        let is_fine = |url: &str, local| check_private(&url.parse().unwrap(), local).is_ok();
        assert!(is_fine("https://r.test", false) && is_fine("http://[::1]:5000", true));
        assert!(!is_fine("http://r.test", true) && !is_fine("http://localhost", false));
        assert!(!is_fine("http://127.0.0.1@r.test", true));
    }

    #[test]
    fn a_login_follows_a_redirect_only_within_its_origin() {
        let follow = |to: &str| {
            let mut request = Request::new(Method::POST, "https://r.test/a".parse().unwrap());
            request.headers_mut().insert(AUTHORIZATION, "Basic eDp5".parse().unwrap());
            *request.body_mut() = Some("refresh_token=z".into());
            let next = redirected(request, to.parse().unwrap());
            assert_eq!(next.url().as_str(), to);
            (next.headers().contains_key(AUTHORIZATION), next.body().is_some())
        };
        assert_eq!(follow("https://r.test/b"), (true, true));
        assert_eq!(follow("https://r.test:444/a"), (false, false));
        assert_eq!(follow("https://cdn.test/a"), (false, false));
    }
}
