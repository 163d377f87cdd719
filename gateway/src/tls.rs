//! The public port's certificate, which can be replaced while it serves.

use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

/// Its clones share one certificate.
#[derive(Clone)]
pub struct Tls(Arc<RwLock<TlsAcceptor>>);

impl Tls {
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self> {
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>();
        let chain: Vec<_> = chain.context("the certificate chain is not in PEM")?;
        let leaf = chain.first().cloned();
        let key =
            PrivateKeyDer::from_pem_slice(key).context("the certificate's key is not in PEM")?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let config = config.with_no_client_auth().with_single_cert(chain, key);
        let mut config = config.context("can't use the certificate with that key")?;
        leaf.inspect(|leaf| mayfly_telemetry::metrics::note_public_certificate(leaf));
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self(Arc::new(RwLock::new(Arc::new(config).into()))))
    }

    /// Connections that are open stay as they are.
    pub fn replace(&self, renewed: &Self) {
        let acceptor = renewed.acceptor();
        *self.0.write() = acceptor;
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.0.read().clone()
    }
}
