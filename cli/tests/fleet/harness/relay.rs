//! A loopback port that leads to a gateway, and can lose the reply to one request.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;

pub struct Relay {
    pub url: String,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// What the gateway says first, and then the caller, for all later replies to be lost.
    cues: Option<[Vec<u8>; 2]>,
    is_armed: AtomicBool,
    is_mute: AtomicBool,
    is_closed: AtomicBool,
    callers: Mutex<Vec<TcpStream>>,
}

impl Relay {
    pub fn to(url: &str) -> Self {
        Self::start(url, Shared::default())
    }

    /// Once the gateway has said `answer`, nothing comes back from the request that holds `request` on.
    pub fn losing_replies(url: &str, answer: &[u8], request: &str) -> Self {
        Self::start(
            url,
            Shared { cues: Some([answer.into(), request.into()]), ..Shared::default() },
        )
    }

    fn start(url: &str, shared: Shared) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let gateway = url.trim_start_matches("http://").to_owned();
        let (url, shared) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::new(shared));
        let relay = Self { url, shared: Arc::clone(&shared) };
        thread::spawn(move || {
            for caller in
                listener.incoming().flatten().take_while(|_| !shared.is_closed.load(SeqCst))
            {
                let server = TcpStream::connect(&gateway).unwrap();
                shared.callers.lock().unwrap().push(caller.try_clone().unwrap());
                for (from, to, is_reply) in [(&caller, &server, false), (&server, &caller, true)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let shared = Arc::clone(&shared);
                    thread::spawn(move || shared.carry(from, to, is_reply));
                }
            }
        });
        relay
    }

    pub fn is_losing_replies(&self) -> bool {
        self.shared.is_mute.load(SeqCst)
    }
}

impl Shared {
    fn carry(&self, mut from: TcpStream, mut to: TcpStream, is_reply: bool) {
        let (mut buffer, mut recent) = (vec![0; 1 << 16], Vec::<u8>::new());
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if let Some([answer, request]) = &self.cues {
                let cue = if is_reply { answer } else { request };
                recent.drain(..recent.len().saturating_sub(cue.len() - 1));
                recent.extend(&buffer[..count]);
                if recent.windows(cue.len()).any(|window| window == cue) {
                    self.is_mute.fetch_or(!is_reply && self.is_armed.load(SeqCst), SeqCst);
                    self.is_armed.fetch_or(is_reply, SeqCst);
                }
            }
            if !(is_reply && self.is_mute.load(SeqCst)) && to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        self.shared
            .callers
            .lock()
            .unwrap()
            .iter()
            .for_each(|caller| drop(caller.shutdown(Shutdown::Both)));
        // This wakes the thread that accepts.
        drop(TcpStream::connect(self.url.trim_start_matches("http://")));
    }
}
