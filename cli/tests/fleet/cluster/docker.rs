//! Docker, inside a guest.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::harness::{Lab, listed, tool};

/// Writes `$1`, as `docker save` would: Debian with Docker, and a BusyBox to run in it.
const MAKE_IMAGE: &str = r#"
    mkdir -p "${1%/*}"; work=$(mktemp -d "$1.XXXXXX"); trap 'rm -rf "$work"' EXIT; cd "$work"
    apt-config dump Acquire::{http,https,Check-Date,Check-Valid-Until} >apt.conf
    mmdebstrap --quiet --variant=essential --include=docker.io,busybox-static --aptopt="$(<apt.conf)" \
        --keyring=/usr/share/keyrings/debian-archive-keyring.gpg --format=tar \
        bookworm - 'deb http://deb.debian.org/debian bookworm main' >layer.tar
    digest=$(sha256sum layer.tar | cut -c -64)
    echo '{"architecture": "amd64", "os": "linux", "config": {},
        "rootfs": {"type": "layers", "diff_ids": ["sha256:'"$digest"'"]}}' >config.json
    echo '[{"Config": "config.json", "Layers": ["layer.tar"]}]' >manifest.json
    tar -cf image.tar manifest.json config.json layer.tar
    mv image.tar "$1""#;

const START_DOCKER: &str = "set -e
    docker version >/dev/null 2>&1 && exit 1
    dockerd >/var/log/docker 2>&1 &
    until docker version >/dev/null 2>&1; do kill -0 $! || { cat /var/log/docker >&2; exit 1; }; sleep 1; done
    tar -cC /bin busybox | docker import --change 'ENTRYPOINT [\"/busybox\"]' - box >/dev/null
    docker info --format '{{.Driver}} {{.CgroupVersion}}'";

fn image() -> PathBuf {
    let cache = mayfly_worker::host::cache_dir().unwrap();
    let path = cache.join(format!("test-docker-{:.8}.tar", mayfly_proto::id::digest(MAKE_IMAGE)));
    if !path.exists() {
        tool(Command::new("bash").args(["-euc", MAKE_IMAGE, "bash"]).arg(&path));
    }
    path
}

#[test]
#[ignore = "slow, and installs Docker into an image"]
fn containers_run_within_the_vms_policy_and_memory() {
    // Debian's mirror is out of reach from the lab.
    let image = image();
    Lab::exclusive(|lab, allowed| {
        let denied = lab.internet.site();
        lab.mayfly(&format!("template build docker --image {}", image.display()))
            .finish()
            .expect(0);
        let sandbox =
            lab.sandbox(&allowed.fill("--template docker --profile root --allow www.DOMAIN"));
        let exec = |script: &str| sandbox.exec("--json --timeout 5m", script).finish();
        let quietly = |script: &str| {
            let result = exec(script).expect(0).json();
            assert_eq!(result["alerts"], json!([]), "{script}");
            result["stdout"].as_str().unwrap().to_owned()
        };
        assert_eq!(quietly(START_DOCKER), "overlay2 2\n");

        let fetch = allowed.fill("docker run --rm box wget -qO- http://www.DOMAIN/");
        assert_eq!(quietly(&fetch), "hello\n");
        let both = "docker run --rm box sh -c 'wget http://www.DOMAIN/ || wget http://IP/'";
        let result = exec(&denied.fill(both)).expect(1).json();
        let targets = ["IP:80", "www.DOMAIN"].map(|target| denied.fill(target));
        assert_eq!(listed(&result, "denied", "target"), targets);
        denied.assert_untouched();

        let by_name_and_by_port = "set -e; docker network create own >/dev/null
            docker run -d --network own --name web -h web -p 8080:80 box httpd -fh /etc >/dev/null
            docker run --rm --network own box wget -qO- web/hostname
            busybox wget -qO- 169.254.0.2:8080/hostname";
        assert_eq!(quietly(by_name_and_by_port), "web\nweb\n");

        // It meets the limit that all commands share, which keeps some memory for the agent.
        let hog = "docker run --rm box tail /dev/zero; echo $?
            grep -c '^oom [1-9]' /sys/fs/cgroup/memory.events.local";
        assert_eq!(quietly(hog), "137\n1\n");
    });
}
