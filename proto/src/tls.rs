//! The fleet's certificate authority, and the identities that it gives to nodes.
//!
//! A node's certificate holds two DNS names, `ROLE.mayfly` and `NAME.ROLE.mayfly`. A client checks
//! one of them in the handshake, and a server reads the second with [`Role::caller`].

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use tonic::transport::{self, Certificate, ClientTlsConfig, ServerTlsConfig};
use tonic::{Request, Status};

use crate::id::NodeName;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't read or write {}", .0.display())]
    File(PathBuf, #[source] io::Error),
    #[error("can't make a certificate")]
    Certificate(#[from] rcgen::Error),
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Role {
    Scheduler,
    Worker,
}

impl Role {
    fn domain(self) -> &'static str {
        match self {
            Self::Scheduler => "scheduler.mayfly",
            Self::Worker => "worker.mayfly",
        }
    }

    /// The name of the node behind `request`, which must have this role.
    pub fn caller<T>(self, request: &Request<T>) -> Result<NodeName, Status> {
        let name = request.peer_certs().and_then(|chain| {
            let certificate = webpki::EndEntityCert::try_from(chain.first()?).ok()?;
            let mut names = certificate.valid_dns_names();
            names.find_map(|name| name.strip_suffix(self.domain())?.strip_suffix('.')?.parse().ok())
        });
        name.ok_or_else(|| {
            Status::permission_denied(format!("this call needs a {} certificate", self.domain()))
        })
    }
}

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Opens the authority in `dir`, making it if there is none.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Mayfly fleet");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let (certificate_path, key_path) = (dir.join("ca.pem"), dir.join("ca.key"));
        if !certificate_path.exists() {
            let key = KeyPair::generate()?;
            write_private(&key_path, &key.serialize_pem())?;
            write_private(&certificate_path, &params.self_signed(&key)?.pem())?;
        }
        let key = KeyPair::from_pem(&read(&key_path)?)?;
        Ok(Self { certificate: read(&certificate_path)?, issuer: Issuer::new(params, key) })
    }

    pub fn issue(&self, role: Role, name: &NodeName) -> Result<Identity, Error> {
        let full_name = format!("{name}.{}", role.domain());
        let mut params = CertificateParams::new([full_name, role.domain().into()])?;
        params.distinguished_name.push(DnType::CommonName, name.as_str());
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.issuer)?.pem();
        Ok(Identity {
            authority: self.certificate.clone(),
            node: certificate + &key.serialize_pem(),
        })
    }
}

/// What one node needs to prove who it is and to check others.
#[derive(Clone)]
pub struct Identity {
    authority: String,
    /// The certificate and its key, in one file so that they are replaced together.
    node: String,
}

impl Identity {
    pub fn load(dir: &Path) -> Result<Self, Error> {
        Ok(Self { authority: read(&dir.join("ca.pem"))?, node: read(&dir.join("node.pem"))? })
    }

    pub fn save(&self, dir: &Path) -> Result<(), Error> {
        write_private(&dir.join("ca.pem"), &self.authority)?;
        write_private(&dir.join("node.pem"), &self.node)
    }

    /// Accepts only clients with a certificate from this fleet.
    pub fn server(&self) -> ServerTlsConfig {
        ServerTlsConfig::new()
            .identity(transport::Identity::from_pem(&self.node, &self.node))
            .client_ca_root(Certificate::from_pem(&self.authority))
    }

    /// Accepts only a server with this role and, if one is given, this name.
    pub fn client(&self, role: Role, name: Option<&NodeName>) -> ClientTlsConfig {
        let prefix = name.map(|name| format!("{name}.")).unwrap_or_default();
        ClientTlsConfig::new()
            .identity(transport::Identity::from_pem(&self.node, &self.node))
            .ca_certificate(Certificate::from_pem(&self.authority))
            .domain_name(prefix + role.domain())
    }
}

fn read(path: &Path) -> Result<String, Error> {
    fs::read_to_string(path).map_err(|error| Error::File(path.into(), error))
}

/// Replaces a file, whole and durably, with one that only its owner can read.
pub fn write_private(path: &Path, text: &str) -> Result<(), Error> {
    let write = || {
        let draft = path.with_added_extension("new");
        let mut options = OpenOptions::new();
        let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        fs::File::open(std::path::absolute(path)?.with_file_name(""))?.sync_all()
    };
    write().map_err(|error| Error::File(path.into(), error))
}
