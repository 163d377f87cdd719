//! One block of a tar archive, in the V7, ustar or GNU layout.

use std::ops::Range;

use crate::{Error, Result, require};

pub const BYTES: usize = 512;

pub const MODE: Field = Field(100..108, "mode");
pub const UID: Field = Field(108..116, "uid");
pub const GID: Field = Field(116..124, "gid");
pub const SIZE: Field = Field(124..136, "size");
pub const MTIME: Field = Field(136..148, "mtime");
const CHECKSUM: Field = Field(148..156, "checksum");
pub const MAJOR: Field = Field(329..337, "major number");
pub const MINOR: Field = Field(337..345, "minor number");
pub const SPARSE_SIZE: Field = Field(483..495, "sparse size");

pub struct Field(pub Range<usize>, pub &'static str);

pub struct Header(pub [u8; BYTES]);

impl Header {
    pub fn is_blank(&self) -> bool {
        self.0 == [0; BYTES]
    }

    pub fn verify(&self) -> Result<()> {
        let sum = |value: fn(u8) -> i32| {
            let sum = |bytes: &[u8]| bytes.iter().map(|&byte| value(byte)).sum::<i32>();
            sum(&self.0) - sum(&self.0[CHECKSUM.0]) + sum(&[b' '; 8])
        };
        // Some old writers summed signed bytes.
        let is_right = |stated: i32| {
            stated == sum(i32::from) || stated == sum(|byte| byte.cast_signed().into())
        };
        require(self.number(CHECKSUM).is_ok_and(is_right), || {
            "the layer is damaged, or is not a tar archive".into()
        })
    }

    pub fn kind(&self) -> u8 {
        self.0[156]
    }

    pub fn name(&self) -> Vec<u8> {
        let (name, prefix) = (text(&self.0[..100]), text(&self.0[345..500]));
        if self.0[257..263] == *b"ustar\0" && !prefix.is_empty() {
            [prefix, b"/", name].concat()
        } else {
            name.into()
        }
    }

    pub fn target(&self) -> Vec<u8> {
        text(&self.0[157..257]).into()
    }

    /// In octal, or in two's complement after a set top bit.
    pub fn number<T: TryFrom<i128>>(&self, Field(place, name): Field) -> Result<T> {
        let bytes = &self.0[place];
        let value = if bytes[0] & 0x80 == 0 {
            let start = bytes.iter().take_while(|byte| b" \0".contains(byte)).count();
            text(&bytes[start..]).trim_ascii().iter().try_fold(0, |sum, &digit| {
                Some(sum * 8 + i128::from(char::from(digit).to_digit(8)?))
            })
        } else {
            let top = i128::from((bytes[0] << 1).cast_signed() >> 1);
            Some(bytes[1..].iter().fold(top, |sum, &byte| sum * 256 + i128::from(byte)))
        };
        value.and_then(|value| value.try_into().ok()).ok_or_else(|| invalid(name))
    }
}

/// Up to the first NUL.
pub fn text(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

pub fn invalid(field: &str) -> Error {
    Error::Refused(format!("its {field} is not valid"))
}
