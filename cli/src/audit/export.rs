//! The file that holds a copy of the log.
//!
//! ```text
//! HEADING, the first link, each block, END, the last link
//! ```
//!
//! A link or a block is its length, in four bytes with the lowest first, and then its encoding.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use mayfly_client::Client;
use mayfly_proto::public::AuditLink;
use prost::Message;

use super::chain::{Chain, Head};
use crate::draft::Draft;

const HEADING: &[u8] = b"mayfly audit log 1\n";
/// In place of a length.
const END: u32 = u32::MAX;
/// No reply of a fleet is longer.
const MAX_PART_BYTES: u32 = 64 << 20;
const DAMAGED: &str = "the export has been altered or cut short";

pub async fn save(client: &Client, path: &Path) -> Result<Head> {
    let draft = Draft::of(path)?;
    let blocks = client.export_audit().await?;
    let mut writer = Writer::start(BufWriter::new(draft.file()), &blocks.first)?;
    let head = Chain::through(Vec::new()).follow_all(blocks, |block| writer.put(block)).await?;
    writer.finish(&head.0)?;
    draft.keep()?;
    Ok(head)
}

/// `each` gets a block only once the link after it has vouched for it.
pub fn load(path: &Path, chain: Chain, each: impl FnMut(Bytes) -> Result<()>) -> Result<Head> {
    let file = File::open(path).with_context(|| format!("can't read {}", path.display()))?;
    read(BufReader::new(file), chain, each).with_context(|| path.display().to_string())
}

struct Writer<W>(W);

impl<W: Write> Writer<W> {
    fn start(mut to: W, first: &AuditLink) -> Result<Self> {
        to.write_all(HEADING)?;
        let mut writer = Self(to);
        writer.put(&first.encode_to_vec())?;
        Ok(writer)
    }

    fn put(&mut self, part: &[u8]) -> Result<()> {
        self.0.write_all(&u32::try_from(part.len())?.to_le_bytes())?;
        Ok(self.0.write_all(part)?)
    }

    fn finish(mut self, last: &AuditLink) -> Result<()> {
        self.0.write_all(&END.to_le_bytes())?;
        self.put(&last.encode_to_vec())?;
        Ok(self.0.flush()?)
    }
}

fn read(
    mut from: impl Read,
    mut chain: Chain,
    mut each: impl FnMut(Bytes) -> Result<()>,
) -> Result<Head> {
    let mut heading = Vec::new();
    from.by_ref().take(HEADING.len() as u64).read_to_end(&mut heading)?;
    ensure!(heading == HEADING, "it is not a file from `mayfly audit export`, or has been altered");
    chain.start(read_link(&mut from)?)?;
    let mut unvouched = None;
    while let Some(block) = read_part(&mut from)? {
        chain.follow(&block)?;
        unvouched.replace(block).map_or(Ok(()), &mut each)?;
    }
    let head = chain.finish(&read_link(&mut from)?)?;
    ensure!(from.read(&mut [0])? == 0, "the export has been altered: it goes on past its end");
    unvouched.map_or(Ok(()), each)?;
    Ok(head)
}

fn read_link(from: &mut impl Read) -> Result<AuditLink> {
    read_part(from)?.and_then(|part| AuditLink::decode(part).ok()).context(DAMAGED)
}

fn read_part(from: &mut impl Read) -> Result<Option<Bytes>> {
    let mut fill = |buffer: &mut [u8]| {
        from.read_exact(buffer).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => io::Error::other(DAMAGED),
            _ => error,
        })
    };
    let mut length = [0; 4];
    fill(&mut length)?;
    let mut part = match u32::from_le_bytes(length) {
        END => return Ok(None),
        length @ ..=MAX_PART_BYTES => vec![0; length as usize],
        _ => bail!(DAMAGED),
    };
    fill(&mut part)?;
    Ok(Some(part.into()))
}

#[cfg(test)]
mod tests {
    use mayfly_proto::public::{AuditBlock, AuditRecord};

    use super::super::chain::Mark;
    use super::*;

    /// The file, its blocks, and the head before each block and after the last.
    fn sample(actions: &[&str]) -> (Vec<u8>, Vec<Bytes>, Vec<Head>) {
        let mut link = AuditLink { number: 6, previous: Bytes::new() }.after(b"expired");
        let (mut file, mut blocks, mut heads) = (Vec::new(), Vec::new(), vec![Head(link.clone())]);
        let mut writer = Writer::start(&mut file, &link).unwrap();
        for &action in actions {
            let records = vec![AuditRecord { action: action.into(), ..AuditRecord::default() }];
            let block =
                AuditBlock { number: link.number, previous: link.previous.clone(), records };
            let block = Bytes::from(block.encode_to_vec());
            writer.put(&block).unwrap();
            link = link.after(&block);
            blocks.push(block);
            heads.push(Head(link.clone()));
        }
        writer.finish(&link).unwrap();
        (file, blocks, heads)
    }

    fn check(file: &[u8], noted: Option<&Head>) -> (Result<Head>, Vec<Bytes>) {
        let marks = noted.map(|head| Mark { head: head.clone(), origin: "the noted head".into() });
        let mut given = Vec::new();
        let keep = |block| {
            given.push(block);
            Ok(())
        };
        (read(file, Chain::through(Vec::from_iter(marks)), keep), given)
    }

    #[test]
    fn an_export_reads_back_through_each_of_its_heads() {
        for actions in [&[][..], &["one", "two", "three"]] {
            let (file, blocks, heads) = sample(actions);
            for noted in &heads {
                let (head, given) = check(&file, Some(&noted.to_string().parse().unwrap()));
                assert_eq!((Some(&head.unwrap()), &given), (heads.last(), &blocks));
            }
        }
        assert_eq!(Head::default().to_string().parse::<Head>().unwrap(), Head::default());
        assert!("7:".parse::<Head>().is_err() && "7:abc".parse::<Head>().is_err());
    }

    #[test]
    fn any_changed_lost_or_added_byte_is_caught_before_its_block_is_used() {
        let (file, blocks, _) = sample(&["one", "two", "three"]);
        for place in 0..file.len() {
            let mut changed = file.clone();
            changed[place] ^= 1;
            for altered in [&changed, &file[..place], &[&file, &file[place..]].concat()] {
                let (head, given) = check(altered, None);
                assert!(head.unwrap_err().to_string().contains("altered"), "{place}");
                assert!(blocks.starts_with(&given), "{place}");
            }
        }
    }

    #[test]
    fn only_a_noted_head_shows_a_chain_that_was_made_again() {
        let (_, _, heads) = sample(&["one", "two"]);
        for (actions, cause) in [(&["one", "2", "three"][..], "altered"), (&["one"], "cut short")] {
            let (file, ..) = sample(actions);
            assert!(check(&file, None).0.is_ok());
            assert!(check(&file, heads.last()).0.unwrap_err().to_string().contains(cause));
        }
        let expired = check(&sample(&["one"]).0, Some(&Head::default())).0;
        assert!(expired.unwrap_err().to_string().contains("expired"));
    }
}
