//! Whether this process should be sent work. Answering costs one load, so anyone may ask.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use hyper::header::{CACHE_CONTROL, CONTENT_TYPE};
use hyper::{Response, StatusCode};

#[derive(Clone, Copy)]
pub enum Obstacle {
    Starting,
    NoLeader,
    Behind,
    NoSession,
    Upgrading,
    Stopping,
}

const REASONS: [(Obstacle, &str); 6] = [
    (Obstacle::Starting, "it is starting"),
    (Obstacle::NoLeader, "it knows of no leader"),
    (Obstacle::Behind, "it has not caught up with a leader"),
    (Obstacle::NoSession, "it has no session with a leader"),
    (Obstacle::Upgrading, "a rollout is changing its host"),
    (Obstacle::Stopping, "it is draining, and will stop"),
];

static STANDING: AtomicU8 = AtomicU8::new(Obstacle::Starting.bit());

impl Obstacle {
    const fn bit(self) -> u8 {
        1 << self as u8
    }
}

pub fn set(obstacle: Obstacle, stands: bool) {
    if stands {
        STANDING.fetch_or(obstacle.bit(), Relaxed);
    } else {
        STANDING.fetch_and(!obstacle.bit(), Relaxed);
    }
}

/// The obstacle stands again once the result is dropped.
pub fn clear_while(obstacle: Obstacle) -> impl Drop {
    struct Cleared(Obstacle);
    impl Drop for Cleared {
        fn drop(&mut self) {
            set(self.0, true);
        }
    }
    set(obstacle, false);
    Cleared(obstacle)
}

pub(crate) fn is_ready() -> bool {
    STANDING.load(Relaxed) == 0
}

/// The answer to `/healthz` or `/readyz`. A daemon that can't go on exits, so any answer is health.
pub fn answer(path: &str) -> Option<Response<String>> {
    let (status, text) = match (path, STANDING.load(Relaxed)) {
        ("/healthz", _) => (StatusCode::OK, "alive\n".into()),
        ("/readyz", 0) => (StatusCode::OK, "ready\n".into()),
        ("/readyz", standing) => {
            let reasons = REASONS.iter().filter(|(obstacle, _)| standing & obstacle.bit() != 0);
            let lines = reasons.map(|(_, reason)| format!("not ready: {reason}\n"));
            (StatusCode::SERVICE_UNAVAILABLE, lines.collect())
        }
        _ => return None,
    };
    Some(respond(status, "text/plain; charset=utf-8", text))
}

pub(crate) fn respond(status: StatusCode, kind: &'static str, text: String) -> Response<String> {
    let head = Response::builder().status(status).header(CONTENT_TYPE, kind);
    head.header(CACHE_CONTROL, "no-store").body(text).expect("the headers are constants")
}
