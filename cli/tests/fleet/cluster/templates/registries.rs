//! Pulls from a real `docker-registry`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::{busybox, offline};
use crate::harness::{Cluster, Layer, as_root, enter_loopback, eventually, sha256};

const LOGIN: &str = "ali:open:sesame";
const HTPASSWD: &str = "ali:$2b$04$XOv1k6y.Q2y/15KR3mYpCuvAhyH4CS6mEP4uCHpQgAPRsi7Nzlk6S";
const LOCKED: &str = "auth: {htpasswd: {realm: tests, path: htpasswd}}";

/// All of a cluster's registries serve the same images. Killed on drop.
struct Registry(Child);

impl Registry {
    fn start(cluster: &Cluster, address: &str, http: &str, more: &str) -> Self {
        cluster.write("htpasswd", HTPASSWD);
        let storage = "storage: {filesystem: {rootdirectory: registry}}";
        cluster.write(
            "registry.yml",
            format!("version: 0.1\n{storage}\nhttp: {{addr: '{address}', {http}}}\n{more}"),
        );
        let log =
            File::options().create(true).append(true).open(cluster.path("registry.log")).unwrap();
        let mut server = Command::new("setpriv");
        server
            .args(["--pdeathsig", "KILL"])
            .arg(
                mayfly_worker::host::find_program("docker-registry").expect("run ops/setup --test"),
            )
            .args(["serve", "registry.yml"])
            .current_dir(cluster.path(""));
        let registry = Self(server.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        eventually("the registry listens", || TcpStream::connect(address).is_ok());
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// To the registry on port 5000. Returns the manifest, as it has it.
fn push(cluster: &Cluster, name: &str, options: &str, layers: &[&[u8]]) -> String {
    cluster.save("pushed.tar", json!({}), layers);
    let image = format!("docker://localhost:5000/{name}");
    cluster.tool(&format!(
        "skopeo --insecure-policy copy -q --dest-tls-verify=false --dest-creds {LOGIN} {options} docker-archive:pushed.tar {image}
        skopeo inspect --raw --tls-verify=false --creds {LOGIN} {image}"
    ))
}

/// A registry that has `localhost:5000/busybox`, with the user `app`.
pub(super) fn with_busybox(cluster: &Cluster) -> impl Drop + use<> {
    let registry = Registry::start(cluster, "127.0.0.1:5000", "", "");
    let users = "root:x:0:0::/root:/bin/sh\napp:x:500:500::/home/app:/bin/sh\n";
    push(cluster, "busybox", "", &[&busybox().file("etc/passwd", 0o644, users).finish()]);
    registry
}

fn naming(name: &str) -> Vec<u8> {
    Layer::default().file("name", 0o644, name).finish()
}

#[test]
fn a_private_image_is_pulled_by_tag_digest_or_index_and_each_layer_once() {
    offline(1, 1, |cluster| {
        let _registry = Registry::start(cluster, "127.0.0.1:5000", "", LOCKED);
        let base = busybox().finish();
        push(cluster, "team/app", "--format v2s2", &[&base, &naming("one")]);
        let run = || cluster.sh("--image localhost:5000/team/app", "cat /name");
        run().refused("docker login");
        let wrong =
            run().env("MAYFLY_REGISTRY_AUTH", "ali:guess").finish().expect(125).mentions("401");
        assert!(!wrong.stderr.contains("guess"));
        assert_eq!(run().env("MAYFLY_REGISTRY_AUTH", LOGIN).ok(), "one");

        let two = push(
            cluster,
            "team/app",
            "--format oci --dest-compress-format zstd",
            &[&base, &naming("two")],
        );
        assert_eq!(run().ok(), "one", "a later run asks no registry");
        let auths = json!({"auths": {"localhost:5000": {"auth": BASE64_STANDARD.encode(LOGIN)}}});
        cluster.write("docker/config.json", auths.to_string());
        let name = cluster.list("template list")[0]["name"].as_str().unwrap().to_owned();
        let downloads = || {
            fs::read_to_string(cluster.path("registry.log"))
                .unwrap()
                .matches("\"GET /v2/team/app/blobs")
                .count()
        };
        let before = downloads();
        cluster.build(&format!("{name} --image localhost:5000/team/app")).ok();
        assert_eq!(downloads() - before, 2, "the config, and the one new layer");
        assert_eq!(run().ok(), "two");

        let arm = push(cluster, "team/app:arm", "--format oci", &[&naming("arm")]);
        let entry = |manifest: &str, architecture| {
            json!({
                "mediaType": "application/vnd.oci.image.manifest.v1+json",
                "digest": format!("sha256:{}", sha256(manifest.as_bytes())),
                "size": manifest.len(),
                "platform": {"os": "linux", "architecture": architecture},
            })
        };
        let kind = "application/vnd.oci.image.index.v1+json";
        let index = json!({"schemaVersion": 2, "mediaType": kind, "manifests": [entry(&arm, "arm64"), entry(&two, "amd64")]}).to_string();
        cluster.write("index", &index);
        cluster.tool(&format!("curl -fsS -u {LOGIN} -T index -H 'Content-Type: {kind}' localhost:5000/v2/team/app/manifests/all"));
        cluster.write("docker/config.json", r#"{"credHelpers": {"localhost:5000": "test"}}"#);
        let helper = r#"[ "$1 $(cat)" = "get localhost:5000" ] && echo '{"Username": "ali", "Secret": "open:sesame"}'"#;
        cluster.write("docker/docker-credential-test", format!("#!/bin/sh\n{helper}"));
        cluster.tool("chmod +x docker/docker-credential-test");
        let path = format!("{}:/usr/bin:/bin", cluster.path("docker").display());
        let build = |version: &str| {
            cluster
                .build(&format!("picked --image localhost:5000/team/app{version}"))
                .env("PATH", &path)
        };
        build(&format!("@sha256:{}", sha256(index.as_bytes()))).ok();
        assert_eq!(cluster.sh("--template picked", "cat /name").ok(), "two");
        build(":none").refused("check the name and the tag");

        let layer =
            serde_json::from_str::<serde_json::Value>(&arm).unwrap()["layers"][0]["digest"].clone();
        cluster.tool(&format!("printf X | dd of=$(echo registry/docker/registry/v2/blobs/sha256/*/$(echo {layer} | cut -c8-))/data bs=1 seek=4 conv=notrunc"));
        build(":arm").refused("has been altered");
    });
}

/// Stands in for a registry that wants a token, and keeps its blobs elsewhere, on port 5000.
fn serve_tokens(listener: &TcpListener) {
    for mut peer in listener.incoming().flatten().take(100) {
        let mut reader = BufReader::new(peer.try_clone().unwrap());
        if !reader.fill_buf().is_ok_and(|start| start.starts_with(b"GET")) {
            continue;
        }
        let head = Vec::from_iter(
            reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
        );
        let (path, has) = (head[0].split(' ').nth(1).unwrap(), |text: &str| {
            head.iter().any(|line| line.ends_with(text))
        });
        let (status, body) = match path {
            "/token?scope=repository%3Aapp%3Apull&service=tests" if has(&BASE64_STANDARD.encode(LOGIN)) => {
                ("200 OK".into(), r#"{"access_token": "granted"}"#)
            }
            _ if path.starts_with("/token") => ("200 OK".into(), r#"{"token": "anonymous"}"#),
            _ if has("Bearer granted") => (format!("307 Moved\r\nLocation: http://127.0.0.1:5000{path}"), ""),
            _ => ("401 No\r\nWWW-Authenticate: Bearer realm=\"http://localhost:5001/token\",service=\"tests\"".into(), ""),
        };
        let _ = write!(
            peer,
            "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
    }
}

#[test]
fn tokens_and_private_authorities_work_and_plain_http_does_not() {
    as_root(|| {
        enter_loopback();
        let cluster = &Cluster::with_slots(1);
        cluster.tool("PATH=$PATH:/usr/sbin ip address add 192.0.2.5/32 dev lo");
        let _open = Registry::start(cluster, "0.0.0.0:5000", "", "");
        push(cluster, "app", "", &[&naming("app")]);
        let build = |registry: &str| {
            cluster.build(&format!("app --image {registry}/app")).env("NO_PROXY", "192.0.2.5")
        };
        build("192.0.2.5:5000").refused("can't read from 192.0.2.5");

        let listener = TcpListener::bind("127.0.0.1:5001").unwrap();
        thread::spawn(move || serve_tokens(&listener));
        build("localhost:5001").refused("docker login");
        build("localhost:5001")
            .env("MAYFLY_REGISTRY_AUTH", LOGIN)
            .finish()
            .expect(0)
            .mentions("1 of 1 layers");

        cluster.tool(
            "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
            $new -subj /CN=tests -keyout ca.key -out ca.pem
            $new -subj /CN=registry -CA ca.pem -CAkey ca.key -keyout tls.key -out tls.pem \
                -addext subjectAltName=IP:192.0.2.5 -addext basicConstraints=CA:FALSE",
        );
        let _secure = Registry::start(
            cluster,
            "192.0.2.5:443",
            "tls: {certificate: tls.pem, key: tls.key}",
            "",
        );
        build("192.0.2.5").refused("SSL_CERT_FILE");
        build("192.0.2.5").env("SSL_CERT_FILE", cluster.path("ca.pem")).ok();
        assert_eq!(cluster.list("template list")[0]["source"], "192.0.2.5/app:latest");
    });
}
