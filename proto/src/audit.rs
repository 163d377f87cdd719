//! The audit log's chain, and questions about its records.

use bytes::Bytes;
use prost::Message;

use crate::public::audit_record::Kind;
use crate::public::{AuditLink, AuditQuery, AuditRecord, AuditTask};
use crate::types::sighting::Kind as Seen;
use crate::types::{Command, Inputs, Severity};

pub const KINDS: [&str; 12] = [
    "queued",
    "started",
    "ended",
    "policy",
    "command",
    "lookup",
    "connection",
    "transfer",
    "secret",
    "alert",
    "overflow",
    "admin",
];
const MAX_ARGV_BYTES: usize = 1024;

#[derive(Debug, thiserror::Error)]
#[error("the audit log has been altered or cut short, at or just before block {0}")]
pub struct Altered(pub u64);

impl AuditLink {
    /// The link that the block after this one must have. `block` is an encoded `AuditBlock`.
    pub fn after(&self, block: &[u8]) -> Self {
        Self {
            number: self.number + 1,
            previous: Bytes::copy_from_slice(blake3::hash(block).as_bytes()),
        }
    }

    /// Moves past a block, which must have this link. That vouches for the block before it, so the
    /// last one is sound only once the chain has arrived at a link that is known from elsewhere.
    pub fn follow(&mut self, block: &Bytes) -> Result<(), Altered> {
        // A link's fields are a block's first two.
        self.must_be(&Self::decode(block.clone()).map_err(|_| Altered(self.number))?)?;
        *self = self.after(block);
        Ok(())
    }

    pub fn must_be(&self, known: &Self) -> Result<(), Altered> {
        if self == known { Ok(()) } else { Err(Altered(self.number)) }
    }
}

/// As many of the arguments as the log keeps. The environment is left out, as it may hold credentials.
pub fn abridge(argv: &[String]) -> Vec<String> {
    let (mut kept, mut room) = (Vec::new(), MAX_ARGV_BYTES);
    for word in argv {
        let Some(left) = room.checked_sub(word.len() + 1) else {
            kept.push(format!("{}…", &word[..word.floor_char_boundary(room)]));
            break;
        };
        kept.push(word.clone());
        room = left;
    }
    kept
}

impl AuditTask {
    pub fn running(command: &Command, inputs: Option<&Inputs>) -> Self {
        let mut encoded = command.encode_to_vec();
        inputs.iter().for_each(|inputs| inputs.encode(&mut encoded).expect("a vector grows"));
        let digest = Bytes::copy_from_slice(&blake3::hash(&encoded).as_bytes()[..16]);
        Self { argv: abridge(&command.argv), digest, ..Self::default() }
    }

    /// What the fleet calls it, given its record's `id`.
    pub fn id_in(&self, id: &str) -> String {
        self.index.map_or_else(|| id.into(), |index| crate::id::task_of_batch(id, index))
    }
}

impl AuditRecord {
    /// One of [`KINDS`].
    pub fn kind_name(&self) -> &'static str {
        match self.kind() {
            Kind::Queued => "queued",
            Kind::Started => "started",
            Kind::Ended => "ended",
            Kind::Policy => "policy",
            Kind::Admin => "admin",
            Kind::Sighting => {
                match self.sighting.as_ref().map_or(Seen::Alert, |sighting| sighting.kind()) {
                    Seen::Command => "command",
                    Seen::Lookup => "lookup",
                    Seen::Connection => "connection",
                    Seen::Transfer => "transfer",
                    Seen::Secret => "secret",
                    Seen::Alert => "alert",
                    Seen::Overflow => "overflow",
                }
            }
        }
    }

    pub fn severity(&self) -> Severity {
        self.sighting.as_ref().map_or(Severity::None, |sighting| sighting.tripwire().severity())
    }
}

impl AuditQuery {
    /// The part of a record that matches, if any does.
    pub fn select(&self, mut record: AuditRecord) -> Option<AuditRecord> {
        let is = |wanted: &str, found: &str| wanted.is_empty() || wanted == found;
        let batched = crate::id::batch_of_task(&self.id);
        let (id, index) =
            batched.as_ref().map_or((&*self.id, None), |(id, index)| (id, Some(*index)));
        let matches = record.unix_ms >= self.since_unix_ms
            && (self.until_unix_ms == 0 || record.unix_ms <= self.until_unix_ms)
            && is(&self.tenant, &record.tenant)
            && is(&self.key, &record.key)
            && is(&self.agent, record.spec.as_ref().map_or("", |spec| &spec.agent))
            && is(id, &record.id)
            && is(&self.worker, &record.worker)
            && is(&self.kernel, &record.kernel)
            && is(&self.host_kernel, &record.host_kernel)
            && (self.kinds.is_empty() || self.kinds.iter().any(|kind| kind == record.kind_name()))
            && (!self.denied || record.sighting.as_ref().is_some_and(|sighting| sighting.denied))
            && record.severity() >= self.severity();
        if matches && index.is_some() {
            record.tasks.retain(|task| task.index == index);
        }
        (matches && (index.is_none() || !record.tasks.is_empty())).then_some(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::public::AuditBlock;

    #[test]
    fn any_changed_byte_or_missing_block_breaks_the_chain() {
        let (mut head, mut blocks) = (AuditLink::default(), Vec::new());
        for action in ["one", "two", "three"] {
            let records = vec![AuditRecord { action: action.into(), ..AuditRecord::default() }];
            let block =
                AuditBlock { number: head.number, previous: head.previous.clone(), records }
                    .encode_to_vec();
            head = head.after(&block);
            blocks.push(block);
        }
        let is_sound = |blocks: &[Vec<u8>]| {
            let mut link = AuditLink::default();
            blocks
                .iter()
                .try_for_each(|block| link.follow(&block.clone().into()))
                .and_then(|()| link.must_be(&head))
                .is_ok()
        };
        assert!(is_sound(&blocks));
        for place in 0..blocks.len() {
            assert!(!is_sound(&[&blocks[..place], &blocks[place + 1..]].concat()));
            for byte in 0..blocks[place].len() {
                let mut altered = blocks.clone();
                altered[place][byte] ^= 1;
                assert!(!is_sound(&altered));
            }
        }
    }

    #[test]
    fn long_arguments_are_cut_between_characters() {
        let kept = abridge(&["sh".into(), "é".repeat(600), "more".into()]);
        assert_eq!(kept, ["sh".into(), format!("{}…", "é".repeat(510))]);
    }
}
