//! The digests by which OCI names things.

use std::fmt;
use std::io::{self, Read};

use anyhow::{Context as _, Error, Result, ensure};
use aws_lc_rs::digest::{Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_hex = |hex: &str| hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        let parts = text.split_once(':').filter(|(_, hex)| is_hex(hex));
        ensure!(
            matches!(
                parts.map(|(name, hex)| (name, hex.len())),
                Some(("sha256", 64) | ("sha512", 128))
            ),
            "{text:.140} is not a sha256 or sha512 digest"
        );
        Ok(Self(text))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl Digest {
    pub fn short(&self) -> &str {
        &self.0[7..19]
    }

    /// Its place in an OCI layout.
    pub fn path(&self) -> String {
        format!("blobs/{}", self.0.replace(':', "/"))
    }

    pub fn verify(&self, bytes: impl Read) -> Result<()> {
        self.verifier(bytes).finish()
    }

    pub fn verifier<R: Read>(&self, bytes: R) -> Verifier<R> {
        let algorithm: &Algorithm = if self.0.starts_with("sha256") { &SHA256 } else { &SHA512 };
        Verifier { bytes, hash: Context::new(algorithm), expected: self.clone() }
    }
}

pub struct Verifier<R> {
    bytes: R,
    hash: Context,
    expected: Digest,
}

impl<R: Read> Verifier<R> {
    /// Reads whatever is left.
    pub fn finish(mut self) -> Result<()> {
        let mut buffer = vec![0; crate::section::BUFFER_BYTES];
        while self.read(&mut buffer).context("it can't be read to its end")? > 0 {}
        let found = hex::encode(self.hash.finish());
        ensure!(
            self.expected.0.ends_with(&found),
            "it is damaged or has been altered: its digest should be {}, and is {found}",
            self.expected
        );
        Ok(())
    }
}

impl<R: Read> Read for Verifier<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer)?;
        self.hash.update(&buffer[..count]);
        Ok(count)
    }
}
