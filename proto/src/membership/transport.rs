//! Mutual TLS with a certificate that can be replaced while the node runs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{Stream, stream};
use hyper_util::rt::TokioIo;
use parking_lot::RwLock;
use rustls::client::ResolvesClientCert;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig, SignatureScheme};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client};
use tonic::transport::Channel;

use crate::net;
use crate::socket::{self, Socket, TLS_SEND_BUFFER};
use crate::tls::dns_name;
use crate::types::Role;

#[derive(Debug, Default)]
struct Current(RwLock<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

impl ResolvesClientCert for Current {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }

    fn has_certs(&self) -> bool {
        self.0.read().is_some()
    }
}

pub struct Transport {
    current: Arc<Current>,
    connector: TlsConnector,
    acceptor: TlsAcceptor,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl Transport {
    /// Trusts this CA alone.
    pub fn new(authority: &[u8]) -> Result<Self> {
        Self::build([authority], Arc::default())
    }

    /// Shows the same certificate as this one, now and after a renewal, to the nodes of other CAs.
    pub fn trusting<'a>(&self, authorities: impl IntoIterator<Item = &'a [u8]>) -> Result<Self> {
        Self::build(authorities, Arc::clone(&self.current))
    }

    fn build<'a>(
        authorities: impl IntoIterator<Item = &'a [u8]>,
        current: Arc<Current>,
    ) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for authority in authorities {
            roots.add(authority.into()).context("the fleet's CA is damaged")?;
        }
        let roots = Arc::new(roots);
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?;
        let mut client = client
            .with_root_certificates(Arc::clone(&roots))
            .with_client_cert_resolver(current.clone());
        // A resumed session would carry on an old certificate, or the lack of one.
        client.resumption = rustls::client::Resumption::disabled();
        // A node that is joining has no certificate yet. Every other call demands one.
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
            .allow_unauthenticated()
            .build()?;
        let server =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let mut server = server
            .with_client_cert_verifier(Arc::clone(&verifier))
            .with_cert_resolver(current.clone());
        server.send_tls13_tickets = 0;
        (client.alpn_protocols, server.alpn_protocols) = (vec![b"h2".into()], vec![b"h2".into()]);
        Ok(Self {
            current,
            connector: Arc::new(client).into(),
            acceptor: Arc::new(server).into(),
            verifier,
        })
    }

    pub fn present(&self, certificate: &[u8], key: &[u8]) -> Result<()> {
        let (chain, key) =
            (vec![certificate.to_vec().into()], PrivatePkcs8KeyDer::from(key.to_vec()));
        let certified =
            CertifiedKey::from_der(chain, key.into(), self.connector.config().crypto_provider())?;
        *self.current.0.write() = Some(Arc::new(certified));
        Ok(())
    }

    /// Connects when it is first used, and again after a break.
    pub fn channel(&self, address: &str, dns_name: String) -> Result<Channel> {
        let endpoint = net::endpoint(format!("http://{address}"));
        let endpoint = endpoint.with_context(|| format!("{address:?} is not HOST:PORT"))?;
        let target = (self.connector.clone(), address.to_owned(), ServerName::try_from(dns_name)?);
        Ok(endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
            let (connector, address, name) = target.clone();
            async move { connect(&connector, &address, name).await.map(TokioIo::new) }
        })))
    }

    /// One connection, to any scheduler.
    pub async fn connect(&self, address: &str) -> Result<client::TlsStream<Socket>> {
        let name = ServerName::try_from(dns_name(Role::Scheduler, None))?;
        Ok(connect(&self.connector, address, name).await?)
    }

    pub fn acceptor(&self) -> &TlsAcceptor {
        &self.acceptor
    }

    /// Whether the certificate is a scheduler's, from a CA that this trusts.
    pub fn is_scheduler(&self, certificate: &CertificateDer) -> bool {
        let name = dns_name(Role::Scheduler, None);
        self.verifier.verify_client_cert(certificate, &[], UnixTime::now()).is_ok()
            && webpki::EndEntityCert::try_from(certificate)
                .is_ok_and(|parsed| parsed.valid_dns_names().any(|known| known == name))
    }

    /// Handshakes run side by side, so a silent client holds up nobody.
    pub fn accept(
        &self,
        listener: TcpListener,
    ) -> impl Stream<Item = io::Result<TlsStream<Socket>>> + use<> {
        let (acceptor, (done, mut connections)) = (self.acceptor.clone(), mpsc::channel(64));
        tokio::spawn(async move {
            while !done.is_closed() {
                let Ok((socket, _)) = listener.accept().await else {
                    // Out of descriptors, most likely.
                    sleep(Duration::from_millis(50)).await;
                    continue;
                };
                let _only_slower = socket.set_nodelay(true);
                let (handshake, done) = (socket::accept(&acceptor, socket), done.clone());
                tokio::spawn(async move {
                    if let Ok(Ok(connection)) = timeout(net::HANDSHAKE_LIMIT, handshake).await {
                        drop(done.send(Ok(connection)).await);
                    }
                });
            }
        });
        stream::poll_fn(move |context| connections.poll_recv(context))
    }
}

async fn connect(
    connector: &TlsConnector,
    address: &str,
    name: ServerName<'static>,
) -> io::Result<client::TlsStream<Socket>> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let mut stream = connector.connect(name, Socket::new(socket)).await?;
    stream.get_mut().1.set_buffer_limit(TLS_SEND_BUFFER);
    Ok(stream)
}
