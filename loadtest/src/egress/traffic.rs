//! The servers and the client, which are the same with the proxy between them and without.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::client::Resumption;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

pub const DOMAIN: &str = "bench.test";
const TLS_PORT: u16 = 443;
const PIECE: usize = 256 << 10;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));
static ZEROS: [u8; PIECE] = [0; PIECE];

/// One way for a connection to be allowed.
pub struct Route {
    /// The first label of its host's name.
    pub name: &'static str,
    pub port: u16,
}

/// They last as long as the process. `POST /N` is answered with N bytes.
pub struct Servers {
    /// In PEM.
    pub authority: String,
}

impl Servers {
    pub fn start(address: Ipv4Addr) -> Result<Self> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "mayfly-loadtest");
        let (authority, key) =
            (CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?, KeyPair::generate()?);
        let own = CertificateParams::new([format!("*.{DOMAIN}")])?.signed_by(&key, &authority)?;
        let key = key.serialize_der().try_into().map_err(anyhow::Error::msg)?;
        let tls = Arc::new(
            ServerConfig::builder_with_provider(default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(vec![own.into()], key)?,
        );

        for port in [80, TLS_PORT, 8080] {
            let (listener, tls) = (TcpListener::bind((address, port))?, Arc::clone(&tls));
            let serve = move |peer: TcpStream| {
                tune(&peer)?;
                match port {
                    TLS_PORT => {
                        answer(StreamOwned::new(ServerConnection::new(Arc::clone(&tls))?, peer))
                    }
                    _ => answer(peer),
                }
            };
            // The client reports whatever goes wrong.
            thread::spawn(move || listener.incoming().flatten().for_each(|peer| drop(serve(peer))));
        }
        let resolver = UdpSocket::bind((address, 53))?;
        thread::spawn(move || while resolve(&resolver, address).is_ok() {});
        Ok(Self { authority: authority.pem() })
    }
}

/// Every name has the one address.
fn resolve(socket: &UdpSocket, address: Ipv4Addr) -> Result<usize> {
    let mut query = [0; 512];
    let (_, asker) = socket.recv_from(&mut query)?;
    let name = query[12..].iter().position(|&byte| byte == 0).context("a name ends")?;
    let (counts, record) =
        ([0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0], [0xc0, 12, 0, 1, 0, 1, 0, 0, 14, 16, 0, 4]);
    let reply = [&query[..2], &counts, &query[12..name + 17], &record, &address.octets()].concat();
    Ok(socket.send_to(&reply, asker)?)
}

fn tune(stream: &TcpStream) -> Result<()> {
    stream.set_nodelay(true)?;
    stream.set_write_timeout(PATIENCE)?;
    Ok(stream.set_read_timeout(PATIENCE)?)
}

fn answer(peer: impl Read + Write) -> Result<()> {
    let mut peer = BufReader::with_capacity(PIECE, peer);
    let request = receive(&mut peer)?;
    let wanted = request.split([' ', '/']).nth(2).context("a request has a path")?.parse()?;
    send(peer.get_mut(), "HTTP/1.1 200 OK", wanted)
}

fn send(peer: &mut impl Write, head: &str, length: u64) -> Result<()> {
    let mut left = usize::try_from(length)?;
    let mut first = format!("{head}\r\nContent-Length: {length}\r\n\r\n").into_bytes();
    // So that a short message is one packet.
    first.extend((left > 0).then_some(0));
    left = left.saturating_sub(1);
    peer.write_all(&first)?;
    while left > 0 {
        left -= peer.write(&ZEROS[..left.min(PIECE)])?;
    }
    Ok(peer.flush()?)
}

/// Reads a whole message, and returns its head.
fn receive(peer: &mut impl BufRead) -> Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(peer.read_line(&mut head)? > 0, "the connection has closed");
    }
    head.make_ascii_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut left: usize = length.map_or(Ok(0), str::parse)?;
    while left > 0 {
        let count = peer.fill_buf()?.len().min(left);
        ensure!(count > 0, "a body was cut short");
        peer.consume(count);
        left -= count;
    }
    Ok(head)
}

pub struct Caller {
    tls: Arc<ClientConfig>,
    resolver: Ipv4Addr,
}

impl Caller {
    pub fn new(authorities: &str, resolver: Ipv4Addr) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            CertificateDer::pem_slice_iter(authorities.as_bytes()).flatten(),
        );
        let mut tls = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        // As for a program that has just started.
        tls.resumption = Resumption::disabled();
        Ok(Self { tls: Arc::new(tls), resolver })
    }

    pub fn look_up(&self, label: &str) -> Result<Duration> {
        let mut query = vec![0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for label in [label].into_iter().chain(DOMAIN.split('.')) {
            query.push(label.len().try_into()?);
            query.extend(label.bytes());
        }
        query.extend([0, 0, 1, 0, 1]);
        let (socket, mut reply) = (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?, [0; 512]);
        socket.set_read_timeout(PATIENCE)?;
        let began = Instant::now();
        socket.send_to(&query, (self.resolver, 53))?;
        socket.recv(&mut reply)?;
        ensure!(reply[7] > 0, "{label}.{DOMAIN} has no address");
        Ok(began.elapsed())
    }

    /// From connecting until `up` bytes have been sent and `down` bytes have come back.
    pub fn exchange(
        &self,
        address: Ipv4Addr,
        route: &Route,
        up: u64,
        down: u64,
    ) -> Result<Duration> {
        fn ask(mut peer: impl Read + Write, head: &str, up: u64) -> Result<Instant> {
            send(&mut peer, head, up)?;
            let mut peer = BufReader::with_capacity(PIECE, peer);
            let reply = receive(&mut peer)?;
            ensure!(reply.starts_with("http/1.1 200"), "a request was answered with {reply:?}");
            Ok(Instant::now())
        }
        let host = format!("{}.{DOMAIN}", route.name);
        let (head, began) = (format!("POST /{down} HTTP/1.1\r\nHost: {host}"), Instant::now());
        let peer = TcpStream::connect((address, route.port))?;
        tune(&peer)?;
        let ended = match route.port {
            TLS_PORT => {
                let tls = ClientConnection::new(Arc::clone(&self.tls), host.try_into()?)?;
                ask(StreamOwned::new(tls, peer), &head, up)
            }
            _ => ask(peer, &head, up),
        };
        Ok(ended.with_context(|| format!("an exchange by {} failed", route.name))? - began)
    }
}
