//! A random order in which nothing is left out for long.

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

pub struct Deck<T: 'static> {
    /// Each card, with how many of it there are.
    full: &'static [(T, usize)],
    left: Vec<T>,
    rng: StdRng,
}

impl<T: Copy> Deck<T> {
    pub fn new(full: &'static [(T, usize)], seed: u64) -> Self {
        Self { full, left: Vec::new(), rng: StdRng::seed_from_u64(seed) }
    }

    pub fn draw(&mut self) -> T {
        if self.left.is_empty() {
            self.left.extend(self.full.iter().flat_map(|&(card, count)| vec![card; count]));
            self.left.shuffle(&mut self.rng);
        }
        self.left.pop().expect("a deck has cards")
    }
}
