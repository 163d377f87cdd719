//! The unit of every stored file: a length, a checksum, and that many bytes.

use anyhow::{Result, ensure};
use bytes::Bytes;
use prost::Message;

pub const HEADER: usize = 8;

pub fn append(file: &mut Vec<u8>, payload: &[u8]) {
    let length =
        u32::try_from(payload.len()).expect("limits keep a frame under 4 GiB").to_le_bytes();
    file.extend(length);
    file.extend(checksum(length, payload).to_le_bytes());
    file.extend(payload);
}

/// It covers the length, so that a run of zeros is no frame.
fn checksum(length: [u8; 4], payload: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&length);
    hasher.update(payload);
    hasher.finalize()
}

/// The size of the whole frame that starts with this header.
pub fn size(header: [u8; HEADER]) -> usize {
    let [length @ .., _, _, _, _] = header;
    HEADER + u32::from_le_bytes(length) as usize
}

/// Takes the first frame off `bytes`, and returns its payload.
pub fn split(bytes: &mut Bytes) -> Result<Bytes> {
    let header = bytes.first_chunk().copied().filter(|&header| size(header) <= bytes.len());
    let header = header.ok_or_else(|| anyhow::anyhow!("a frame is cut short"))?;
    let payload = bytes.split_to(size(header)).slice(HEADER..);
    let [length @ .., _, _, _, _] = header;
    ensure!(checksum(length, &payload).to_le_bytes() == header[4..], "a frame's checksum is wrong");
    Ok(payload)
}

/// The payloads of frames that are all whole.
pub fn split_all(mut frames: Bytes) -> Result<Vec<Bytes>> {
    std::iter::from_fn(|| (!frames.is_empty()).then(|| split(&mut frames))).collect()
}

/// For a payload of length-delimited messages.
pub fn messages<T: Message + Default>(mut payload: Bytes) -> Result<Vec<T>> {
    let next = || (!payload.is_empty()).then(|| T::decode_length_delimited(&mut payload));
    Ok(std::iter::from_fn(next).collect::<Result<_, _>>()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damage_is_noticed() {
        let mut file = Vec::new();
        append(&mut file, b"payload");
        assert_eq!(split(&mut file.clone().into()).unwrap(), "payload");
        for place in 0..file.len() {
            let mut damaged = file.clone();
            damaged[place] ^= 1;
            assert!(split(&mut damaged.into()).is_err());
            assert!(split(&mut file[..place].to_vec().into()).is_err());
        }
        assert!(split(&mut vec![0; 64].into()).is_err());
    }
}
