//! The keys that seal secrets, and their file: one key a line, in hex.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::aead::{AES_256_GCM, Aad, Nonce, RandomizedNonceKey};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use bytes::Bytes;
use mayfly_proto::durable;
use mayfly_proto::types::Secret;
use parking_lot::Mutex;
use prost::Message;

use crate::format::SealedSecret;

const MAX_KEYS: usize = 1024;

/// It has no `Debug`, so that it can't be logged.
pub struct SealingKey {
    root: [u8; blake3::KEY_LEN],
    cipher: RandomizedNonceKey,
    signer: Ed25519KeyPair,
}

/// The rules less what the state machine fills in.
fn as_sealed(secret: &Secret) -> Secret {
    Secret { version: 0, set_unix_ms: 0, set_by: String::new(), ..secret.clone() }
}

/// Whoever can alter the state can't point a value at another tenant or host.
fn binding(tenant: &str, secret: &Secret) -> Aad<Vec<u8>> {
    Aad::from([tenant.as_bytes(), b"\0", &as_sealed(secret).encode_to_vec()].concat())
}

impl SealingKey {
    fn new(root: [u8; blake3::KEY_LEN]) -> Self {
        let derive = |purpose| blake3::derive_key(purpose, &root);
        let cipher = RandomizedNonceKey::new(&AES_256_GCM, &derive("mayfly 1 sealing secrets"));
        let signer = Ed25519KeyPair::from_seed_unchecked(&derive("mayfly 1 signing tokens"));
        let (cipher, signer) = cipher.ok().zip(signer.ok()).expect("any 32 bytes are a key");
        Self { root, cipher, signer }
    }

    /// It is also the public key that checks [`Self::sign`].
    pub fn name(&self) -> &[u8] {
        self.signer.public_key().as_ref()
    }

    /// The key itself.
    pub fn root(&self) -> Bytes {
        Bytes::copy_from_slice(&self.root)
    }

    pub fn seal(&self, tenant: &str, secret: &Secret, value: &[u8]) -> SealedSecret {
        let mut ciphertext = value.to_vec();
        let nonce = self.cipher.seal_in_place_append_tag(binding(tenant, secret), &mut ciphertext);
        SealedSecret {
            secret: Some(as_sealed(secret)),
            key: Bytes::copy_from_slice(self.name()),
            nonce: Bytes::copy_from_slice(nonce.expect("a secret is small").as_ref()),
            ciphertext: ciphertext.into(),
        }
    }

    /// `None` if anything about it has been altered.
    pub fn open(&self, tenant: &str, sealed: &SealedSecret) -> Option<Bytes> {
        let nonce = Nonce::try_assume_unique_for_key(&sealed.nonce).ok()?;
        let mut bytes = sealed.ciphertext.to_vec();
        let value = self.cipher.open_in_place(nonce, binding(tenant, sealed.rules()), &mut bytes);
        value.ok().map(|value| Bytes::copy_from_slice(value))
    }

    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.signer.sign(message).as_ref().to_vec()
    }
}

pub struct Keyring {
    path: PathBuf,
    /// All of them are synced.
    keys: Mutex<Vec<Arc<SealingKey>>>,
    writing: Mutex<()>,
}

impl Keyring {
    pub fn open(dir: &Path) -> Result<Self> {
        let (keys, writing) = Default::default();
        let keyring = Self { path: dir.join("secrets.key"), keys, writing };
        keyring.merge(&[]).map(|_| keyring)
    }

    pub fn get(&self, name: &[u8]) -> Option<Arc<SealingKey>> {
        self.keys.lock().iter().find(|key| key.name() == name).cloned()
    }

    pub fn names(&self) -> Vec<Bytes> {
        self.keys.lock().iter().map(|key| Bytes::copy_from_slice(key.name())).collect()
    }

    /// One that is already there, or else a new one.
    pub fn any(&self) -> Result<Arc<SealingKey>> {
        let _one_at_a_time = self.writing.lock();
        if self.keys.lock().is_empty() {
            let mut root = [0; blake3::KEY_LEN];
            aws_lc_rs::rand::fill(&mut root).ok().context("there is no source of randomness")?;
            self.store(vec![root])?;
        }
        Ok(Arc::clone(&self.keys.lock()[0]))
    }

    /// Keeps a peer's keys, and any that an operator has put in the file. Returns them all.
    pub fn merge(&self, theirs: &[Bytes]) -> Result<Vec<Bytes>> {
        let _one_at_a_time = self.writing.lock();
        let theirs = theirs.iter().map(|root| root[..].try_into()).collect::<Result<_, _>>();
        self.store(theirs.context("a peer's key has the wrong length")?)?;
        Ok(self.keys.lock().iter().map(|key| key.root()).collect())
    }

    fn store(&self, more: Vec<[u8; blake3::KEY_LEN]>) -> Result<()> {
        let (on_disk, mut keys) = (self.read()?, self.keys.lock().clone());
        for root in on_disk.iter().chain(&more) {
            if keys.iter().all(|key| key.root != *root) {
                ensure!(keys.len() < MAX_KEYS, "there may be {MAX_KEYS} keys that seal secrets");
                keys.push(Arc::new(SealingKey::new(*root)));
            }
        }
        if keys.iter().any(|key| !on_disk.contains(&key.root)) {
            let lines = keys.iter().map(|key| format!("{}\n", blake3::Hash::from(key.root)));
            durable::replace(&self.path, String::from_iter(lines))?;
        }
        *self.keys.lock() = keys;
        Ok(())
    }

    fn read(&self) -> Result<Vec<[u8; blake3::KEY_LEN]>> {
        let path = self.path.display();
        let text = match fs::read_to_string(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            text => text.with_context(|| format!("can't read {path}"))?,
        };
        let _the_folder_is_private = fs::set_permissions(&self.path, Permissions::from_mode(0o600));
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
        let parse = |(line, number): (&str, u32)| {
            blake3::Hash::from_hex(line).ok().map(Into::into).with_context(|| {
                format!(
                    "line {number} of {path} is not 64 hex digits; copy the file again, or delete it if another scheduler has it"
                )
            })
        };
        lines.filter(|(line, _)| !line.is_empty()).map(parse).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_for_its_tenant_and_its_rules() {
        let key = SealingKey::new([7; 32]);
        let secret = Secret { name: "n".into(), hosts: vec!["a.test".into()], ..Secret::default() };
        let sealed = key.seal("one", &secret, b"value");
        let with = |secret| SealedSecret { secret: Some(secret), ..sealed.clone() };
        assert_eq!(
            key.open("one", &with(Secret { version: 3, ..secret.clone() })).unwrap(),
            "value"
        );
        assert_eq!(key.open("two", &sealed), None);
        assert_eq!(key.open("one", &with(Secret { hosts: vec!["b.test".into()], ..secret })), None);
        assert_eq!(SealingKey::new([8; 32]).open("one", &sealed), None);
    }

    #[test]
    fn a_file_that_is_copied_over_another_loses_no_key() {
        let dir = tempfile::tempdir().unwrap();
        let (keyring, path) = (Keyring::open(dir.path()).unwrap(), dir.path().join("secrets.key"));
        assert!(!path.exists());
        let made = keyring.any().unwrap();
        fs::write(&path, format!("\r\n{}\r\n\r\n", "0A".repeat(32))).unwrap();
        assert_eq!(keyring.merge(&[]).unwrap().len(), 2);
        let reopened = Keyring::open(dir.path()).unwrap();
        assert!(reopened.get(made.name()).is_some());
        assert!(reopened.get(SealingKey::new([10; 32]).name()).is_some());
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

        fs::write(&path, "\n0123abcd\n").unwrap();
        let refusal = format!("{:#}", Keyring::open(dir.path()).err().unwrap());
        assert!(refusal.starts_with("line 2 of") && !refusal.contains("0123abcd"), "{refusal}");
    }
}
