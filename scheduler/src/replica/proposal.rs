//! A command on its way to the log. Its caller, its retry and the leader's inbox share one copy.

use std::sync::Arc;

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use crate::format::command::Op;
use crate::format::{Command, Entry, Placement, Time};

/// The field number of `Entry.commands`.
const COMMANDS: u32 = 2;
/// A field's key and its length, at their longest.
const FRAMING_BYTES: usize = 6;
const USUAL_PLACEMENT_BYTES: usize = 32;

#[derive(Clone)]
pub struct Proposal {
    /// The rest of the `Command`, encoded.
    heading: Vec<u8>,
    pub op: Option<Arc<Op>>,
}

impl Proposal {
    pub fn new(origin: u64, sequence: u64, key: String, op: Option<Arc<Op>>) -> Self {
        Self { heading: Command { origin, sequence, key, op: None }.encode_to_vec(), op }
    }

    pub fn op(&self) -> Option<&Op> {
        self.op.as_deref()
    }

    pub fn encoded_len(&self) -> usize {
        self.heading.len() + self.op().map_or(0, Op::encoded_len)
    }
}

/// One of the leader's own, which nobody waits for.
impl From<Op> for Proposal {
    fn from(op: Op) -> Self {
        Self { heading: Vec::new(), op: Some(op.into()) }
    }
}

impl From<Command> for Proposal {
    fn from(Command { origin, sequence, key, op }: Command) -> Self {
        Self::new(origin, sequence, key, op.map(Arc::new))
    }
}

impl From<Proposal> for Command {
    fn from(Proposal { heading, op }: Proposal) -> Self {
        let heading = Self::decode(heading.as_slice()).expect("it was encoded here");
        Self { op: op.map(Arc::unwrap_or_clone), ..heading }
    }
}

/// The bytes of the `Entry` that holds these.
pub fn encode_entry(time: Time, proposals: &[Proposal], placements: Vec<Placement>) -> Vec<u8> {
    let sizes = Vec::from_iter(proposals.iter().map(Proposal::encoded_len));
    let mut bytes = Entry { time: Some(time), ..Entry::default() }.encode_to_vec();
    bytes.reserve(
        sizes.iter().map(|size| FRAMING_BYTES + size).sum::<usize>()
            + placements.len() * USUAL_PLACEMENT_BYTES,
    );
    for (proposal, size) in proposals.iter().zip(sizes) {
        encode_key(COMMANDS, WireType::LengthDelimited, &mut bytes);
        encode_varint(size as u64, &mut bytes);
        bytes.extend(&proposal.heading);
        proposal.op().into_iter().for_each(|op| op.encode(&mut bytes));
    }
    Entry { placements, ..Entry::default() }.encode(&mut bytes).expect("a vector grows");
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proposals_encode_as_the_entry_of_their_commands_does() {
        let op = Some(Op::Lose("x".repeat(200)));
        let commands = vec![
            Command { origin: 7, sequence: 300, key: "key".into(), op: op.clone() },
            Command { op, ..Command::default() },
            Command::default(),
        ];
        let proposals = Vec::from_iter(commands.iter().cloned().map(Proposal::from));
        let time = Time { unix_ms: 1, uptime_us: 2 };
        let placements = vec![Placement { worker: 3, single: "s".into(), ..Placement::default() }];
        let bytes = encode_entry(time, &proposals, placements.clone());
        assert_eq!(Vec::from_iter(proposals.into_iter().map(Command::from)), commands);
        assert_eq!(bytes, Entry { time: Some(time), commands, placements }.encode_to_vec());
    }
}
