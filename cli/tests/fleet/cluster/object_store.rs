//! Blobs in a real S3 server. It and the fleet are in a namespace that has only loopback.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::harness::{
    Cluster, as_root, enter_loopback, eventually, files_holding, folder_on_disk, noise, skip,
};

const ENDPOINT: &str = "http://127.0.0.1:8333";
const BUCKET: &str = "--blob-store s3://blobs/some/prefix";

fn keys(secret: &str) -> Vec<(&'static str, String)> {
    let keys = [
        ("AWS_ENDPOINT", ENDPOINT),
        ("AWS_ACCESS_KEY_ID", "tester"),
        ("AWS_SECRET_ACCESS_KEY", secret),
    ];
    keys.map(|(name, value)| (name, value.into())).into()
}

struct Seaweed {
    server: Child,
    folder: TempDir,
}

impl Seaweed {
    fn program() -> Option<PathBuf> {
        let installed = mayfly_worker::host::cache_dir().unwrap().join("seaweedfs/bin/weed");
        mayfly_worker::host::find_program("weed").or(installed.exists().then_some(installed))
    }

    fn start(program: PathBuf) -> Self {
        let folder = folder_on_disk();
        let credentials = json!([{"accessKey": "tester", "secretKey": "right"}]);
        let identity = json!({"name": "tester", "credentials": credentials, "actions": ["Admin"]});
        fs::write(folder.path().join("s3.json"), json!({"identities": [identity]}).to_string())
            .unwrap();
        let options = "server -dir=. -ip=127.0.0.1 -s3 -s3.config=s3.json -master.telemetry=false \
            -master.volumeSizeLimitMB=256 -volume.max=32 -filer.localSocket=filer.sock \
            -s3.localSocket=s3.sock";
        let log = File::create(folder.path().join("log")).unwrap();
        let mut server = Command::new(program);
        server.args(options.split(' ')).current_dir(&folder).stdout(Stdio::null()).stderr(log);
        let mut seaweed = Self { server: server.spawn().unwrap(), folder };
        eventually("the S3 server makes a bucket, and can store in it", || {
            let log = fs::read_to_string(seaweed.folder.path().join("log")).unwrap();
            assert!(seaweed.server.try_wait().unwrap().is_none(), "{log}");
            let put = |words: &str| {
                let mut curl = Command::new("curl");
                curl.args(
                    "-sf --noproxy * --aws-sigv4 aws:amz:us-east-1:s3 -u tester:right -X PUT"
                        .split(' '),
                );
                curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
                    .current_dir(&seaweed.folder);
                curl.args(format!("{ENDPOINT}/{words}").split(' '))
                    .output()
                    .unwrap()
                    .status
                    .success()
            };
            put("blobs");
            put("blobs/first -T s3.json")
        });
        seaweed
    }
}

impl Drop for Seaweed {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

/// A batch's one task copies this from its input to its output, and both are blobs.
fn echo(cluster: &Cluster, text: &str) -> String {
    cluster.submit("", json!({"command": ["cat"], "stdin": text.repeat(4000)}).to_string())
}

#[test]
#[ignore = "slow, and needs seaweedfs"]
fn templates_and_paused_sandboxes_live_in_the_bucket() {
    let Some(program) = Seaweed::program() else {
        return skip("the S3 test: put `weed` on PATH, or micromamba for `ops/setup --all`");
    };
    as_root(|| {
        enter_loopback();
        let (seaweed, mut cluster) = (Seaweed::start(program), Cluster::start(3, ""));
        cluster.add_worker("w1", 2, "");
        let early = echo(&cluster, "in-the-log");
        cluster.results(&early);

        for (secret, url, cause) in [
            ("wrong", "s3://blobs", "403"),
            ("right", "s3://missing", "NoSuchBucket"),
            ("right", "blobs", "is not s3://BUCKET"),
        ] {
            let node = cluster.scheduler(
                &format!("bad-{}", &cause[..2].to_lowercase()),
                &format!("--blob-store {url}"),
            );
            node.env = keys(secret);
            node.start();
            node.fails_with(cause);
        }
        for name in ["s1", "s2", "s3"] {
            let node = cluster.node(name);
            node.stop(Signal::TERM);
            (node.env, node.words) = (keys("right"), format!("{} {BUCKET}", node.words));
            cluster.bring_up(name);
        }
        assert!(cluster.results(&early).contains("in-the-log"));
        let late = echo(&cluster, "in-the-bucket");
        assert!(cluster.results(&late).contains("in-the-bucket"));

        cluster.grant("default", "root");
        // Large enough for several parts.
        let (context, large) = (cluster.path("context"), noise(20 << 20));
        fs::create_dir(&context).unwrap();
        fs::write(context.join("large"), &large).unwrap();
        fs::write(context.join("Dockerfile"), "FROM scratch\nCOPY large /\n").unwrap();
        cluster
            .mayfly("template build big --dockerfile Dockerfile --context .")
            .in_folder(&context)
            .ok();
        let sandbox = cluster.sandbox("--template big");
        let copy = |words: &str| {
            let words = format!("sandbox cp {}", words.replace("ID", &sandbox.id));
            cluster.mayfly(&words).in_folder(&context)
        };
        copy("Dockerfile ID:note").ok();
        sandbox.call("pause", "").ok();
        let (note, large_copy) = (copy("ID:note note"), copy("ID:/large copy"));

        let folders = ["s1", "s2", "s3"].map(|name| cluster.path(name));
        let holding = |text: &str| {
            files_holding(&text.repeat(100), &[], &folders.each_ref().map(PathBuf::as_path))
        };
        assert!(!holding("in-the-log").is_empty());
        assert_eq!(holding("in-the-bucket"), Vec::<PathBuf>::new());
        for folder in &folders {
            let sizes = fs::read_dir(folder.join("archive")).unwrap();
            assert!(
                sizes.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() < 1 << 20
            );
        }

        let leader = cluster.leader();
        cluster.node(&leader).stop(Signal::KILL);
        cluster.node("w1").stop(Signal::KILL);
        cluster.mayfly("node remove w1").ok();
        cluster.add_worker("w2", 2, "");
        sandbox.call("resume", "").ok();
        note.ok();
        large_copy.ok();
        assert!(fs::read_to_string(context.join("note")).unwrap().starts_with("FROM"));
        assert!(fs::read(context.join("copy")).unwrap() == large);

        let node = cluster.node(&leader);
        node.words = node.words.replace(BUCKET, "");
        cluster.bring_up(&leader);
        let results = cluster.through(&[&leader]).mayfly(&format!("batch results {late}"));
        results.refused("no --blob-store");

        // An outage is something to wait for, and no fault of the task.
        drop(seaweed);
        let other = if leader == "s1" { "s2" } else { "s1" };
        let mut waiting =
            cluster.through(&[other]).mayfly(&format!("batch results {late}")).spawn();
        eventually("it has tried twice", || {
            cluster.node(other).log().matches("bucket failed").count() >= 2 || waiting.has_ended()
        });
        assert!(!waiting.has_ended(), "{}", waiting.finish().stderr);
    });
}
