//! The worker's connection to the agent in one VM.

use std::time::{Duration, Instant};
use std::{fmt, io};

use anyhow::{Context, Result, ensure};
use hyper_util::rt::TokioIo;
use mayfly_proto::flow::{BATCH, MAX_CHUNK, OUTPUTS, QUEUED_CHUNKS, WINDOW};
use mayfly_proto::guest::agent_client::AgentClient;
use mayfly_proto::guest::host_frame::Frame;
use mayfly_proto::guest::{GuestFrame, HostFrame, Identity, Start};
use mayfly_proto::types::{Alert, Command, Empty, Exit, ImageConfig, Profile};
use mayfly_proto::{AGENT_GREETING, saturate, unix_time};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Streaming;
use tonic::transport::{Channel, Endpoint};

use crate::briefly;
use crate::jail::Jail;
use crate::vmm::Driver;

const MAX_FRAME: usize = (OUTPUTS.len() + 1) * MAX_CHUNK;
const LAST_WORDS_BYTES: usize = 600;
/// A guest that has not answered a ping for this long has gone silent.
const SILENCE: Duration = Duration::from_secs(30);

pub struct Agent {
    client: AgentClient<Channel>,
    /// Opened ahead, so that starting a command takes one message.
    spare: Mutex<Option<Line>>,
    alerts: Mutex<Option<Streaming<Alert>>>,
    hang_up: DropGuard,
}

/// For calls from other tasks, which must let go of the connection when its owner does.
#[derive(Clone)]
pub struct Remote {
    pub client: AgentClient<Channel>,
    pub hung_up: CancellationToken,
}

/// The two directions of one command's stream.
pub struct Line {
    pub to_guest: mpsc::Sender<HostFrame>,
    pub from_guest: Streaming<GuestFrame>,
}

impl Agent {
    /// Tries until the agent answers, so the caller sets a deadline.
    pub async fn connect(driver: &dyn Driver, jail: &Jail) -> Result<Self> {
        let greet = || async {
            let mut stream = driver.dial(jail).await?;
            // The usual size is just short of a batch.
            rustix::net::sockopt::set_socket_send_buffer_size(&stream, BATCH)?;
            let mut greeting = [0; AGENT_GREETING.len()];
            stream.read_exact(&mut greeting).await?;
            ensure!(greeting == AGENT_GREETING, "these bytes are left from an earlier connection");
            Ok(stream)
        };
        // On a serial port, a guest may miss a hang-up that is followed at once by a new connection.
        let (mut patience, mut pause) = (Duration::from_secs(2), Duration::from_millis(5));
        let mut stream = loop {
            match timeout(patience, greet()).await {
                Ok(Ok(stream)) => break Some(stream),
                Ok(Err(_)) => pause = (pause * 2).min(Duration::from_millis(200)),
                Err(_) => (patience, pause) = (patience * 2, patience / 8),
            }
            sleep(pause).await;
        };
        let only_once = tower::service_fn(move |_| {
            std::future::ready(
                stream.take().map(TokioIo::new).ok_or(io::Error::other("the agent hung up")),
            )
        });
        let window = u32::try_from(WINDOW)?;
        let channel = Endpoint::from_static("http://agent")
            .initial_stream_window_size(window)
            .max_frame_size(window)
            // The largest, so that stalled tunnels hold up nothing else. Their number bounds the memory.
            .initial_connection_window_size(i32::MAX.cast_unsigned())
            .http2_keep_alive_interval(SILENCE)
            .keep_alive_timeout(SILENCE)
            .connect_with_connector(only_once)
            .await?;
        let client = AgentClient::new(channel).max_decoding_message_size(MAX_FRAME);
        Ok(Self {
            client,
            spare: Mutex::default(),
            alerts: Mutex::default(),
            hang_up: CancellationToken::new().drop_guard(),
        })
    }

    pub fn remote(&self) -> Remote {
        Remote { client: self.client.clone(), hung_up: self.hang_up.token().clone() }
    }

    pub async fn freeze(&self) -> Result<()> {
        self.client.clone().freeze(Empty {}).await.map(drop).map_err(briefly)
    }

    /// With no `hostname`, the VM stays the machine that it was.
    pub async fn prepare(
        &self,
        hostname: &str,
        profile: Profile,
        image: Option<ImageConfig>,
    ) -> Result<()> {
        let identity = Identity {
            entropy: rand::random::<[u8; 32]>().to_vec().into(),
            unix_ns: saturate(unix_time().as_nanos()),
            hostname: hostname.into(),
            profile: profile.into(),
            image,
        };
        self.client
            .clone()
            .prepare(identity)
            .await
            .map(drop)
            .map_err(briefly)
            .context("the agent can't prepare the VM")
    }

    async fn open_line(&self) -> Result<Line> {
        let (to_guest, frames) = mpsc::channel(QUEUED_CHUNKS);
        let from_guest = self
            .client
            .clone()
            .run(ReceiverStream::new(frames))
            .await
            .map_err(briefly)?
            .into_inner();
        Ok(Line { to_guest, from_guest })
    }

    pub async fn keep_spare_line(&self) -> Result<()> {
        if self.spare.lock().is_none() {
            let line = self.open_line().await?;
            *self.spare.lock() = Some(line);
        }
        Ok(())
    }

    pub async fn watch_ahead(&self) -> Result<()> {
        let alerts = self.alerts().await?;
        *self.alerts.lock() = Some(alerts);
        Ok(())
    }

    pub async fn alerts(&self) -> Result<Streaming<Alert>> {
        if let Some(alerts) = self.alerts.lock().take() {
            return Ok(alerts);
        }
        Ok(self.client.clone().watch(Empty {}).await.map_err(briefly)?.into_inner())
    }

    pub async fn start(&self, start: Start) -> Result<Line> {
        let spare = self.spare.lock().take();
        let line = match spare {
            Some(line) => line,
            None => self.open_line().await?,
        };
        let start = Start { unix_ns: saturate(unix_time().as_nanos()), ..start };
        line.to_guest.send(HostFrame { frame: Some(Frame::Start(start)) }).await?;
        Ok(line)
    }

    /// It has no time limit, and what it prints fits in one window, so it can be left to itself.
    pub fn own_command(argv: &[impl AsRef<str>]) -> Result<Command> {
        let argv = argv.iter().map(|word| word.as_ref().into()).collect();
        let command = Command { argv, max_output: WINDOW / 4, ..Command::default() }.resolved()?;
        Ok(Command { timeout_ms: u64::from(u32::MAX) * 1000, ..command })
    }

    pub async fn run_to_end(&self, command: Command) -> Result<Finished> {
        // No user's command can have this id.
        let id = format!("_{}", rand::random::<u64>());
        let mut line = self.start(Start { id, command: Some(command), ..Start::default() }).await?;
        let (mut first_output, mut last_words) = (None, Vec::new());
        loop {
            let frame =
                line.from_guest.message().await.map_err(briefly)?.context("the agent hung up")?;
            first_output = first_output.or((!frame.output.is_empty()).then(Instant::now));
            last_words.extend(frame.output.into_iter().flat_map(|chunk| chunk.data));
            last_words.drain(..last_words.len().saturating_sub(LAST_WORDS_BYTES));
            if let Some(exit) = frame.exit {
                line.to_guest.send(HostFrame { frame: Some(Frame::Release(Empty {})) }).await?;
                drop(line.to_guest);
                while line.from_guest.message().await?.is_some() {}
                return Ok(Finished { exit, first_output, last_words });
            }
        }
    }
}

/// A command of the worker's own.
pub struct Finished {
    exit: Exit,
    pub first_output: Option<Instant>,
    pub last_words: Vec<u8>,
}

impl Finished {
    pub fn has_succeeded(&self) -> bool {
        self.exit.exit_code == Some(0)
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.exit.exit_code {
            Some(code) => write!(out, "exited with {code}"),
            None => write!(out, "ended as `{}`", self.exit.outcome().name()),
        }?;
        match String::from_utf8_lossy(&self.last_words).trim() {
            "" => Ok(()),
            words => write!(out, ", after printing {words:?}"),
        }
    }
}
