//! Sends a VM's sightings to the schedulers, each exactly once.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use mayfly_proto::fleet::Testimony;
use mayfly_proto::types::Sighting;
use prost::Message;

use super::Witness;
use crate::link::Schedulers;

/// Sightings that come close together then share a commit, and none competes with a start.
const DELAY: Duration = Duration::from_millis(100);
const READ_BYTES: u64 = 256 << 10;
const MAX_PER_CALL: usize = 512;

fn each(path: &Path, start: u64, mut take: impl FnMut(Sighting) -> bool) -> io::Result<u64> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(start))?;
    file.take(READ_BYTES).read_to_end(&mut bytes)?;
    let (mut rest, mut whole) = (bytes.as_slice(), 0);
    while let Ok(sighting) = Sighting::decode_length_delimited(&mut rest) {
        whole = bytes.len() - rest.len();
        if !take(sighting) {
            break;
        }
    }
    Ok(start + whole as u64)
}

/// Some of the sightings from `start` on, and where the next one starts.
pub(super) fn read(path: &Path, start: u64) -> io::Result<(Vec<Sighting>, u64)> {
    let mut sightings = Vec::new();
    let end = each(path, start, |sighting| {
        sightings.push(sighting);
        true
    })?;
    Ok((sightings, end))
}

/// The same, with those that differ only in time and bytes added up.
fn gather(path: &Path, start: u64) -> io::Result<(Vec<Sighting>, u64)> {
    let (mut sightings, mut places) = (Vec::<Sighting>::new(), HashMap::new());
    let end = each(path, start, |one| {
        let place = *places
            .entry(Sighting { unix_ms: 0, bytes_out: 0, bytes_in: 0, ..one.clone() })
            .or_insert(sightings.len());
        match sightings.get_mut(place) {
            Some(sum) => {
                sum.count += one.count;
                sum.bytes_out += one.bytes_out;
                sum.bytes_in += one.bytes_in;
            }
            None => sightings.push(one),
        }
        sightings.len() < MAX_PER_CALL
    })?;
    Ok((sightings, end))
}

impl Witness {
    pub async fn keep_testifying(&self, schedulers: &Schedulers) -> Infallible {
        let mut written = self.written.subscribe();
        // An earlier run of the worker may have left some.
        let mut told = 0;
        while let Ok(length) = written.wait_for(|&length| length > told).await.map(|length| *length)
        {
            told = length;
            tokio::time::sleep(DELAY).await;
            self.testify(schedulers).await;
        }
        unreachable!("the witness holds the sender")
    }

    /// Returns once the audit log has all that has been seen, or the schedulers will never take it.
    pub async fn testify(&self, schedulers: &Schedulers) {
        let length = *self.written.borrow();
        while *self.heard.lock() < length {
            if let Err(error) = self.testify_once(schedulers).await {
                return tracing::error!(
                    "can't report what {} did: {error:#}",
                    schedulers.attempt.sandbox_id
                );
            }
        }
    }

    async fn testify_once(&self, schedulers: &Schedulers) -> Result<()> {
        let start = *self.heard.lock();
        let (sightings, end) = gather(&self.path, start)?;
        ensure!(end > start, "its record is damaged");
        let testimony =
            &Testimony { attempt: Some(schedulers.attempt.clone()), start, end, sightings };
        let answer = schedulers
            .ask(|mut scheduler| async move { scheduler.testify(testimony.clone()).await })
            .await;
        *self.heard.lock() = answer.map_err(crate::briefly)?.get_ref().end;
        Ok(())
    }
}
