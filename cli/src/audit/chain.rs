//! Following the log's chain, through heads that are known from elsewhere.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mayfly_client::AuditBlocks;
use mayfly_proto::public::AuditLink;

/// How many blocks the log had at some moment, and the last one's digest. It vouches for them all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Head(pub AuditLink);

impl fmt::Display for Head {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.0.number, hex::encode(&self.0.previous))
    }
}

impl FromStr for Head {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (number, digest) = text.trim().split_once(':')?;
            let number = number.parse().ok()?;
            let previous = match (number, digest) {
                (0, "") => Bytes::new(),
                _ => Bytes::copy_from_slice(blake3::Hash::from_hex(digest).ok()?.as_bytes()),
            };
            Some(Self(AuditLink { number, previous }))
        };
        parse().context(
            "write it as `mayfly audit verify` printed it: a number, a colon and 64 hex digits",
        )
    }
}

/// A head that the chain must pass through.
#[derive(Clone)]
pub struct Mark {
    pub head: Head,
    /// As in "the head of …".
    pub origin: String,
}

pub struct Chain {
    marks: Vec<Mark>,
    link: AuditLink,
}

impl Chain {
    pub fn through(marks: Vec<Mark>) -> Self {
        Self { marks, link: AuditLink::default() }
    }

    pub fn start(&mut self, first: AuditLink) -> Result<()> {
        for Mark { head, origin } in &self.marks {
            ensure!(
                first.number <= head.0.number,
                "the log starts at block {}, past {origin}, at {}; those blocks have expired or were removed",
                first.number,
                head.0.number
            );
        }
        self.link = first;
        self.check_marks()
    }

    /// Vouches for the block before this one.
    pub fn follow(&mut self, block: &Bytes) -> Result<()> {
        self.link.follow(block)?;
        self.check_marks()
    }

    /// Vouches for the last block.
    pub fn finish(self, end: &AuditLink) -> Result<Head> {
        self.link.must_be(end)?;
        for Mark { head, origin } in &self.marks {
            ensure!(
                head.0.number <= end.number,
                "the log has {} blocks, and {origin} has {}; it is older than that, or has been cut short",
                end.number,
                head.0.number
            );
        }
        Ok(Head(self.link))
    }

    /// Follows a fleet's log from its start to its end.
    pub async fn follow_all(
        mut self,
        mut blocks: AuditBlocks,
        mut each: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Head> {
        self.start(blocks.first.clone())?;
        while let Some(part) = blocks.next().await? {
            for block in part {
                self.follow(&block)?;
                each(&block)?;
            }
        }
        self.finish(&blocks.end)
    }

    fn check_marks(&self) -> Result<()> {
        for Mark { head, origin } in &self.marks {
            ensure!(
                head.0.number != self.link.number || head.0 == self.link,
                "the log does not pass through {origin}: it has been altered before block {}, or is another fleet's",
                head.0.number
            );
        }
        Ok(())
    }
}
