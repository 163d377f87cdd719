//! Secrets outlive a scheduler, and a backup is not enough to open them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;

use crate::harness::{Cluster, Site, as_root};

const VALUE: &str = "a-value-that-must-last";

/// Whether a new task's request carries the secret.
fn is_added(cluster: &Cluster, site: &Site) -> bool {
    let before = site.events("request").len();
    let run = cluster.mayfly(&site.fill("run --allow api.DOMAIN --secret token"));
    run.script(&site.fill("curl -s https://api.DOMAIN/")).finish();
    site.events("request")[before..]
        .iter()
        .any(|request| request["headers"]["authorization"] == format!("Bearer {VALUE}"))
}

#[test]
fn a_secret_outlives_the_scheduler_that_took_it() {
    as_root(|| {
        let (internet, mut cluster) = Cluster::online(3, "");
        let site = internet.site();
        cluster.add_worker("w1", 1, &internet.options());
        let leader = cluster.leader();
        cluster.through(&[&leader]).set_secret(&site.fill("token --host api.DOMAIN"), VALUE);
        cluster.node(&leader).stop(Signal::KILL);
        assert!(is_added(&cluster, &site));
    });
}

#[test]
fn a_restored_fleet_opens_its_secrets_only_with_the_key_that_no_backup_holds() {
    as_root(|| {
        let (internet, mut cluster) = Cluster::online(1, "");
        let site = internet.site();
        cluster.add_worker("w1", 1, &internet.options());
        cluster.set_secret(&site.fill("token --host api.DOMAIN"), VALUE);
        cluster.mayfly("scheduler backup backup").in_folder(cluster.path("")).ok();
        let key_file = cluster.path("s1/secrets.key");
        assert_eq!(key_file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        let stored = fs::read(&key_file).unwrap();
        let mut forms = vec![stored.clone()];
        for word in String::from_utf8_lossy(&stored).split_whitespace() {
            forms.extend(BASE64_STANDARD.decode(word));
            forms.extend(blake3::Hash::from_hex(word).map(|bytes| bytes.as_bytes().to_vec()));
        }
        let backup = fs::read(cluster.path("backup")).unwrap();
        for piece in forms.iter().flat_map(|form| form.chunks_exact(16)) {
            assert!(!backup.windows(16).any(|window| window == piece), "the backup holds the key");
        }

        cluster.node("s1").stop(Signal::KILL);
        cluster.restore("s1");
        cluster.await_state("w1", "ready");
        assert!(!is_added(&cluster, &site));
        assert!(site.events("request").is_empty(), "a request left without its secret");

        cluster.node("new").stop(Signal::TERM);
        fs::copy(key_file, cluster.path("new/secrets.key")).unwrap();
        cluster.bring_up("new");
        cluster.await_state("w1", "ready");
        assert!(is_added(&cluster, &site));
    });
}
