//! The fleet's certificate authority, and what its certificates say.
//!
//! A node's certificate holds two DNS names, `ROLE.mayfly` and `NAME.ROLE.mayfly`. A client checks
//! one of them in the handshake, and a server reads the second with [`Caller::of`].

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use bytes::Bytes;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SignatureAlgorithm,
};
use tonic::{Request, Status};

use crate::fleet::Welcome;
use crate::id::NodeName;
use crate::types::Role;
use crate::{saturate, unix_ms};

const AUTHORITY_NAME: &str = "Mayfly fleet";
/// An uncompressed P-256 point.
const PUBLIC_KEY_BYTES: usize = 65;
/// How far behind a node's clock may be.
const CLOCK_SLACK: Duration = Duration::from_secs(86_400);

pub(crate) fn dns_name(role: Role, name: Option<&str>) -> String {
    format!("{}{}.mayfly", name.map(|name| format!("{name}.")).unwrap_or_default(), role.name())
}

/// The node behind a request. The fleet may since have revoked its key.
#[derive(Clone)]
pub struct Caller {
    pub name: NodeName,
    pub public_key: Bytes,
}

impl Caller {
    pub fn of<T>(request: &Request<T>, role: Role) -> Result<Self, Status> {
        let domain = format!(".{}", dns_name(role, None));
        let caller = request.peer_certs().and_then(|chain| {
            let certificate = webpki::EndEntityCert::try_from(chain.first()?).ok()?;
            let name = certificate
                .valid_dns_names()
                .find_map(|name| name.strip_suffix(&domain)?.parse().ok())?;
            let key = *certificate.subject_public_key_info().last_chunk::<PUBLIC_KEY_BYTES>()?;
            Some(Self { name, public_key: Bytes::copy_from_slice(&key) })
        });
        caller.ok_or_else(|| {
            Status::permission_denied(format!("this call needs a {}'s certificate", role.name()))
        })
    }
}

pub(crate) fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

pub struct Authority(Issuer<'static, KeyPair>);

/// Of a CA that can sign no other.
pub fn authority_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl Authority {
    /// A new CA's certificate and key, in DER.
    pub fn generate() -> Result<(Bytes, Bytes)> {
        let key = new_key()?;
        Ok((
            authority_params(AUTHORITY_NAME).self_signed(&key)?.der().to_vec().into(),
            key.serialize_der().into(),
        ))
    }

    pub fn new(key: &[u8]) -> Result<Self> {
        Ok(Self(Issuer::new(authority_params(AUTHORITY_NAME), KeyPair::try_from(key)?)))
    }

    /// The certificate is due for renewal after a third of its life.
    pub fn issue(
        &self,
        role: Role,
        name: &str,
        public_key: &[u8],
        lifetime: Duration,
    ) -> Result<Welcome> {
        ensure!(public_key.len() == PUBLIC_KEY_BYTES, "the key is not a P-256 point");
        let mut params =
            CertificateParams::new([dns_name(role, Some(name)), dns_name(role, None)])?;
        params.distinguished_name.push(DnType::CommonName, name);
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.not_before = (SystemTime::now() - CLOCK_SLACK).into();
        params.not_after = (SystemTime::now() + lifetime).into();
        let lifetime_ms = saturate(lifetime.as_millis());
        Ok(Welcome {
            certificate: params.signed_by(&Point(public_key), &self.0)?.der().to_vec().into(),
            renew_unix_ms: unix_ms() + lifetime_ms / 3,
            expires_unix_ms: unix_ms() + lifetime_ms,
            ..Welcome::default()
        })
    }
}

struct Point<'a>(&'a [u8]);

impl PublicKeyData for Point<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}
