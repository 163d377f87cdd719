//! Gives back the memory that bulk traffic leaves in the agent's heap.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// By then the buffers are freed, and a burst of connections shares one pass.
const DELAY: Duration = Duration::from_secs(2);

/// Left to itself, the allocator returns the pages of one batch and faults them in again for the next.
pub fn keep_until_trimmed() {
    static ONCE: Once = Once::new();
    // SAFETY: the calls take only numbers.
    ONCE.call_once(|| unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    });
}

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
