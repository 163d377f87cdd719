//! Obeys the scheduler's orders on which versions to run.

pub mod host;
