//! The two TLS sessions of a connection that gets a secret: one with the guest, and one with the server.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use mayfly_proto::tls::authority_params;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

const DAY: Duration = Duration::from_secs(86_400);
const HTTP_1: &[u8] = b"http/1.1";

/// One VM's, which no other guest trusts.
pub struct Authority {
    /// In PEM.
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub fn new(key: KeyPair) -> Result<Self> {
        let params = authority_params("Mayfly worker");
        Ok(Self { certificate: params.self_signed(&key)?.pem(), issuer: Issuer::new(params, key) })
    }
}

pub struct Tls {
    /// For every host that the worker stands in for.
    key: (KeyPair, Arc<dyn SigningKey>),
    pub connector: TlsConnector,
}

impl Tls {
    pub fn new(more_roots: &[u8]) -> Result<Self> {
        let mut client =
            ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots(more_roots)?)
                .with_no_client_auth();
        client.alpn_protocols = vec![HTTP_1.into()];
        // A resumed session would link one tenant's connections to another's.
        client.resumption = rustls::client::Resumption::disabled();
        let key = KeyPair::generate()?;
        let signer = client
            .crypto_provider()
            .key_provider
            .load_private_key(PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        Ok(Self { key: (key, signer), connector: Arc::new(client).into() })
    }

    pub fn stand_in_for(&self, name: &str, authority: &Authority) -> Result<TlsAcceptor> {
        let mut params = CertificateParams::new([name.into()])?;
        params.distinguished_name.push(DnType::CommonName, format!("{name:.64}"));
        params.serial_number = Some(rand::random::<u64>().into());
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        (params.not_before, params.not_after) =
            ((SystemTime::now() - DAY).into(), (SystemTime::now() + DAY).into());
        let certified = CertifiedKey::new(
            vec![params.signed_by(&self.key.0, &authority.issuer)?.into()],
            Arc::clone(&self.key.1),
        );
        let mut server = ServerConfig::builder_with_provider(Arc::clone(
            self.connector.config().crypto_provider(),
        ))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
        (server.alpn_protocols, server.send_tls13_tickets) = (vec![HTTP_1.into()], 0);
        Ok(Arc::new(server).into())
    }
}

fn roots(more: &[u8]) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(more) {
        roots
            .add(certificate.context("--egress-ca is not PEM")?)
            .context("--egress-ca holds a bad certificate")?;
    }
    ensure!(more.is_empty() || !roots.is_empty(), "--egress-ca holds no certificate in PEM");
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Ok(roots)
}
