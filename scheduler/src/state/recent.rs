//! The singles that ended last, which a gateway's index of the history may not have yet.

use super::{State, short_hash};

/// How far that index may lag when its gateway submits.
const RECENT_IDS: u64 = 1 << 14;

impl State {
    /// The place in the ring of the next to end.
    fn next_recent(&self) -> usize {
        (self.records.singles_ended % RECENT_IDS) as usize
    }

    /// Given that it is not among the first `checked` singles that ended.
    pub(super) fn may_have_ended(&self, id: &str, checked: u64) -> bool {
        let unchecked = self.records.singles_ended.saturating_sub(checked);
        let unchecked = usize::try_from(unchecked).unwrap_or(usize::MAX);
        let (newer, older) = self.records.recently_ended.split_at(self.next_recent());
        let hash = short_hash(id);
        let last =
            |ids: &[u64], count: usize| ids[ids.len().saturating_sub(count)..].contains(&hash);
        unchecked > newer.len() + older.len()
            || last(newer, unchecked)
            || last(older, unchecked.saturating_sub(newer.len()))
    }

    /// Raises `checked` as far as this replica can, so that every replica need not search as far.
    pub(super) fn check_recent(&self, id: &str, checked: u64) -> u64 {
        if self.may_have_ended(id, checked) { checked } else { self.records.singles_ended }
    }

    pub(super) fn count_as_ended(&mut self, id: &str) {
        let place = self.next_recent();
        match self.records.recently_ended.get_mut(place) {
            Some(slot) => *slot = short_hash(id),
            None => self.records.recently_ended.push(short_hash(id)),
        }
        self.records.singles_ended += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_passes_neither_an_end_of_the_id_nor_what_has_left_the_ring() {
        let (mut state, ended) = (State::default(), RECENT_IDS + 2);
        (0..ended).for_each(|number| state.count_as_ended(&number.to_string()));
        assert_eq!([5, 6].map(|checked| state.check_recent("5", checked)), [5, ended]);
        assert_eq!(state.check_recent(&RECENT_IDS.to_string(), 5), 5);
        assert_eq!([1, 2].map(|checked| state.check_recent("new", checked)), [1, ended]);
    }
}
