//! The files of a scheduler's public certificate, which SIGHUP has it read again.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use mayfly_gateway::Tls;
use tokio::signal::unix::{SignalKind, signal};

pub struct Certificate {
    chain: PathBuf,
    key: PathBuf,
    pub tls: Tls,
}

impl Certificate {
    pub fn read(chain: PathBuf, key: PathBuf) -> Result<Self> {
        let read = |path: &PathBuf| {
            fs::read(path).with_context(|| format!("can't read {}", path.display()))
        };
        let tls = Tls::from_pem(&read(&chain)?, &read(&key)?)
            .with_context(|| format!("can't serve {} with {}", chain.display(), key.display()))?;
        Ok(Self { chain, key, tls })
    }

    fn reload(&self) {
        match Self::read(self.chain.clone(), self.key.clone()) {
            Ok(renewed) => {
                self.tls.replace(&renewed.tls);
                tracing::info!("reloaded the certificate in {}", self.chain.display());
            }
            Err(error) => tracing::error!("keeping the certificate in use: {error:#}"),
        }
    }
}

/// The signal is caught even with no certificate, or `systemctl reload` would kill the scheduler.
pub fn reload_on_hangup(certificate: Option<Certificate>) -> Result<()> {
    let mut hangups = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            match &certificate {
                Some(certificate) => certificate.reload(),
                None => tracing::info!("there is no certificate to reload"),
            }
        }
    });
    Ok(())
}
