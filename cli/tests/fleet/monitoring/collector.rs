//! An OTLP/HTTP receiver on loopback, which keeps all that it is sent.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use aws_lc_rs::digest::{SHA256, digest};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::metrics::v1::Metric;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;

#[derive(Clone)]
pub struct Export {
    /// In lowercase.
    pub head: String,
    pub body: Vec<u8>,
}

pub struct Collector {
    pub url: String,
    exports: Arc<Mutex<Vec<Export>>>,
}

/// Empty if there is none.
pub fn attribute(attributes: &[KeyValue], key: &str) -> String {
    let found = attributes.iter().find(|one| one.key == key);
    match found.and_then(|one| one.value.clone()?.value) {
        Some(Value::StringValue(text)) => text,
        Some(Value::IntValue(number)) => number.to_string(),
        _ => String::new(),
    }
}

fn node(resource: Option<Resource>) -> String {
    attribute(&resource.unwrap().attributes, "service.instance.id")
}

impl Collector {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let exports = Arc::<Mutex<Vec<Export>>>::default();
        let kept = Arc::clone(&exports);
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let kept = Arc::clone(&kept);
                thread::spawn(move || receive(&socket, &kept));
            }
        });
        Self { url, exports }
    }

    pub fn exports(&self) -> Vec<Export> {
        self.exports.lock().unwrap().clone()
    }

    fn decoded<T: Message + Default>(&self, signal: &str) -> Vec<T> {
        let start = format!("post /v1/{signal} ");
        let exports = self.exports().into_iter().filter(|export| export.head.starts_with(&start));
        exports.map(|export| T::decode(&*export.body).unwrap()).collect()
    }

    /// The spans of a task, each with the node that sent it. The manual says how to find them.
    pub fn trace(&self, id: &str) -> Vec<(String, Span)> {
        let (hash, mut found) = (digest(&SHA256, id.as_bytes()), Vec::new());
        for export in self.decoded::<ExportTraceServiceRequest>("traces") {
            for sent in export.resource_spans {
                let node = node(sent.resource);
                let spans = sent.scope_spans.into_iter().flat_map(|scope| scope.spans);
                let own = spans.filter(|span| span.trace_id == hash.as_ref()[..16]);
                found.extend(own.map(|span| (node.clone(), span)));
            }
        }
        found
    }

    /// The latest that a node has sent of each, by name.
    pub fn metrics(&self, of: &str) -> BTreeMap<String, Metric> {
        let exports = self.decoded::<ExportMetricsServiceRequest>("metrics").into_iter();
        let sent = exports.flat_map(|export| export.resource_metrics);
        let own = sent.filter(|sent| node(sent.resource.clone()) == of);
        let metrics = own.flat_map(|sent| sent.scope_metrics).flat_map(|scope| scope.metrics);
        metrics.map(|metric| (metric.name.clone(), metric)).collect()
    }
}

fn receive(mut socket: &TcpStream, kept: &Mutex<Vec<Export>>) -> io::Result<()> {
    let mut reader = BufReader::new(socket);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if reader.read_line(&mut head)? == 0 {
                return Ok(());
            }
        }
        let head = head.to_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.unwrap().parse().unwrap()];
        reader.read_exact(&mut body)?;
        kept.lock().unwrap().push(Export { head, body });
        socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")?;
    }
}
