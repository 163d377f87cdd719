//! Gives back the memory that bulk traffic leaves in the agent's heap.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// By then the buffers are freed, and a burst of connections shares one pass.
const DELAY: Duration = Duration::from_secs(2);

pub fn trim_soon() {
    static IS_DUE: AtomicBool = AtomicBool::new(false);
    if !IS_DUE.swap(true, Ordering::Relaxed) {
        tokio::spawn(async {
            tokio::time::sleep(DELAY).await;
            IS_DUE.store(false, Ordering::Relaxed);
            // SAFETY: it touches only memory that is free.
            unsafe { libc::malloc_trim(0) };
        });
    }
}
