//! Where a caller wants its work to run, and the headers that steer a call between regions.

use std::str::FromStr;

use crate::id::{self, RegionName, UNNAMED_REGION};
use crate::limits::{Invalid, require};
use crate::public::Wish;

/// Has a call served in the region that it names, unless the call names an id.
pub const REGION_HEADER: &str = "mayfly-region";
/// On a request for new work: serve this only if there is no region to choose. On the refusal: there is.
pub const UNPLACED_HEADER: &str = "mayfly-unplaced";
/// On a refusal: the call was not sent on, since its region can't be reached.
pub const UNSENT_HEADER: &str = "mayfly-unsent";

const MAX_REGIONS: usize = 64;

/// The region that an id belongs to.
pub fn region_named_by(id: &str) -> &str {
    id::region_of(id).unwrap_or(UNNAMED_REGION)
}

impl Wish {
    pub fn check(&self) -> Result<(), Invalid> {
        require(self.regions.len() <= MAX_REGIONS, || {
            format!("name at most {MAX_REGIONS} regions")
        })?;
        self.regions.iter().try_for_each(|name| name.parse::<RegionName>().map(drop))
    }

    pub fn has_alternatives(&self) -> bool {
        self.spill || self.regions.len() > 1
    }

    pub fn allows(&self, region: &str) -> bool {
        self.spill || self.regions.is_empty() || self.regions.iter().any(|name| name == region)
    }

    pub fn first_only(&self) -> Self {
        Self { regions: Vec::from_iter(self.regions.first().cloned()), spill: false }
    }
}

/// Names with commas between them. A last `*` stands for any other region.
impl FromStr for Wish {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut regions = Vec::from_iter(text.split(',').map(|name| name.trim().to_owned()));
        let spill = regions.pop_if(|last| last == "*").is_some();
        let wish = Self { regions, spill };
        wish.check().map(|()| wish)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wish_is_names_in_order_and_perhaps_a_last_star() {
        let wish = |regions: &[&str], spill| Wish {
            regions: regions.iter().map(ToString::to_string).collect(),
            spill,
        };
        assert_eq!("eu".parse::<Wish>().unwrap(), wish(&["eu"], false));
        assert_eq!("us, eu-2,*".parse::<Wish>().unwrap(), wish(&["us", "eu-2"], true));
        assert_eq!("*".parse::<Wish>().unwrap(), wish(&[], true));
        for bad in ["", "eu,", "*,eu", "EU", "eu\nx: y", &["eu"; 65].join(",")] {
            assert!(bad.parse::<Wish>().is_err(), "{bad:?}");
        }
    }
}
