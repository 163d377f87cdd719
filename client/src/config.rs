//! Where a fleet is, and how to be let in.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::{env, fs, io};

use hyper_util::rt::TokioIo;
use mayfly_proto::net;
use mayfly_proto::public::Wish;
use mayfly_proto::public::mayfly_client::MayflyClient;
use rustls::RootCertStore;
use tokio::io::DuplexStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Status};

use crate::Error;
use crate::pulse::Pulse;
use crate::regions::Route;
use crate::retry::{Replica, root_cause};

/// The listing of a large fleet outgrows gRPC's usual 4 MiB.
const MAX_REPLY_BYTES: usize = 64 << 20;

/// The generated client for one replica. It sends the key with every call.
pub type Rpc = MayflyClient<InterceptedService<Channel, Bearer>>;

#[derive(Clone)]
pub struct Config {
    /// The replicas' URLs, with commas between them.
    pub urls: String,
    pub key: String,
    /// A PEM file of authorities to trust in place of the system's.
    pub authority: Option<PathBuf>,
    /// Where new work may run. Other calls that name no id go to its first region.
    pub wish: Wish,
}

impl Config {
    pub fn new(urls: impl Into<String>, key: impl Into<String>) -> Self {
        Self { urls: urls.into(), key: key.into(), authority: None, wish: Wish::default() }
    }

    /// Reads `MAYFLY_URL`, `MAYFLY_API_KEY`, `MAYFLY_CA` and `MAYFLY_REGION`. Without the first
    /// there is no fleet.
    pub fn from_env() -> Result<Option<Self>, Error> {
        let Some(urls) = variable("MAYFLY_URL") else { return Ok(None) };
        let key = variable("MAYFLY_API_KEY").ok_or_else(|| {
            Error::Config("MAYFLY_API_KEY is not set; set it to your key for this fleet".into())
        })?;
        let authority = variable("MAYFLY_CA").map(PathBuf::from);
        let (urls, key) = (urls.to_string_lossy().into(), key.to_string_lossy().into());
        Ok(Some(Self { urls, key, authority, wish: Self::wish_from_env()? }))
    }

    pub fn wish_from_env() -> Result<Wish, Error> {
        let Some(text) = variable("MAYFLY_REGION") else { return Ok(Wish::default()) };
        let wish = text.to_string_lossy().parse();
        wish.map_err(|flaw| Error::Config(format!("can't use MAYFLY_REGION: {flaw}")))
    }

    pub(crate) fn replicas(&self) -> Result<Vec<Replica>, Error> {
        let bearer = Bearer::new(&self.key)?;
        let mut tls = None;
        let replica = |url: &str| {
            let endpoint = self.endpoint(url, &mut tls)?;
            Ok(bearer.replica(url, endpoint.connect_lazy(), endpoint))
        };
        self.urls.split(',').map(str::trim).map(replica).collect()
    }

    /// The first HTTPS URL fills `tls` in for the rest, since reading the authorities is slow.
    fn endpoint(&self, url: &str, tls: &mut Option<ClientTlsConfig>) -> Result<Endpoint, Error> {
        let unusable = |why: &str| Error::Config(format!("can't use the URL {url:?}: {why}"));
        let malformed = || unusable("write it as https://HOST:PORT");
        let endpoint = net::endpoint(url.into()).map_err(|_| malformed())?;
        let host = endpoint.uri().host().ok_or_else(malformed)?.trim_matches(['[', ']']).to_owned();
        match endpoint.uri().scheme_str() {
            Some("https") => {
                let shared = tls.take().map_or_else(|| self.tls(), Ok)?;
                let own = tls.insert(shared).clone().domain_name(host);
                endpoint.tls_config(own).map_err(|error| unusable(&root_cause(&error)))
            }
            Some("http") if is_loopback(&host) => Ok(endpoint),
            Some("http") => Err(unusable("the key would cross the network in clear; use https://")),
            _ => Err(malformed()),
        }
    }

    fn tls(&self) -> Result<ClientTlsConfig, Error> {
        let Some(path) = &self.authority else { return system_tls() };
        let pem = fs::read(path).map_err(|error| {
            Error::Config(format!("can't read MAYFLY_CA, {}: {error}", path.display()))
        })?;
        Ok(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
    }
}

fn system_tls() -> Result<ClientTlsConfig, Error> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if store.is_empty() {
        let advice = "this host has no certificate authorities; name a file of them in MAYFLY_CA";
        return Err(Error::Config(advice.into()));
    }
    Ok(ClientTlsConfig::new().trust_anchors(store.roots))
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

pub(crate) fn piped_replica(
    key: &str,
    open: impl Fn() -> DuplexStream + Send + 'static,
) -> Result<Replica, Error> {
    const URL: &str = "http://localhost";
    let endpoint = net::endpoint(URL.into()).expect("it is a URL");
    let connect = move |_| std::future::ready(io::Result::Ok(TokioIo::new(open())));
    let channel = endpoint.connect_with_connector_lazy(tower::service_fn(connect));
    // The pulse of a lone replica is never taken, so the URL is never dialled.
    Ok(Bearer::new(key)?.replica(URL, channel, endpoint))
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue, Route);

impl Bearer {
    fn new(key: &str) -> Result<Self, Error> {
        let mut header: AsciiMetadataValue = format!("Bearer {}", key.trim())
            .parse()
            .map_err(|_| Error::Config("the API key holds a character that no key has".into()))?;
        header.set_sensitive(true);
        Ok(Self(header, Route::Usual))
    }

    fn replica(&self, url: &str, channel: Channel, endpoint: Endpoint) -> Replica {
        let (bearer, pulse) = (self.clone(), Pulse::new(endpoint));
        Replica { url: url.into(), channel, bearer, pulse, submitter: Default::default() }
    }
}

impl Replica {
    pub fn rpc(&self, route: &Route) -> Rpc {
        let bearer = Bearer(self.bearer.0.clone(), route.clone());
        MayflyClient::with_interceptor(self.channel.clone(), bearer)
            .max_decoding_message_size(MAX_REPLY_BYTES)
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        self.1.mark(request.metadata_mut());
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(url: &str) -> Option<String> {
        Config::new(url, "key").endpoint(url, &mut None).err().map(|error| error.to_string())
    }

    #[test]
    fn plain_http_is_only_for_loopback() {
        for url in ["http://127.0.0.1:1", "http://localhost:1", "http://[::1]:1"] {
            assert_eq!(refusal(url), None);
        }
        for url in ["http://192.0.2.1", "http://localhost.invalid", "http://127.0.0.1@a.invalid"] {
            assert!(refusal(url).unwrap().contains("in clear"), "{url}");
        }
    }

    #[test]
    fn a_url_needs_a_known_scheme() {
        for url in ["", "localhost:7070", "ftp://localhost"] {
            assert!(refusal(url).unwrap().contains("https://HOST:PORT"), "{url}");
        }
    }
}
