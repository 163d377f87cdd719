//! What an image's layers mean, in each kind of archive, and which are refused.

use rustix::process::Signal;
use serde_json::json;
use tar::EntryType;

use super::{busybox, offline};
use crate::harness::{
    Layer, as_root, by_id, column, enter_loopback, lines, mayfly, noise, row, saved_image,
};

const XATTR_READER: &str = r#"
#include <stdio.h>
#include <sys/xattr.h>
int main(int count, char **words) {
    char value[64] = "";
    getxattr(words[1], "user.note", value, 63);
    puts(value);
}"#;

#[test]
fn layers_and_settings_are_right_with_musl_and_with_no_shell() {
    offline(1, 2, |cluster| {
        cluster.write("note.c", XATTR_READER);
        cluster.tool("musl-gcc note.c -o note");
        let musl = Layer::default()
            .copy("/lib/ld-musl-x86_64.so.1")
            .file("bin/note", 0o755, std::fs::read(cluster.path("note")).unwrap())
            .xattr("user.note", "kept")
            .file("noted", 0o644, "")
            .finish();
        let lower = busybox()
            .file(
                "etc/passwd",
                0o644,
                "root:x:0:0::/root:/bin/sh\napp:x:500:600::/home/app:/bin/sh\n",
            )
            .file("data/gone", 0o644, "")
            .file("data/opaque/old", 0o644, "")
            .owned_by(70_000)
            .file("data/file", 0o4754, "shared")
            .finish();
        let upper = Layer::default()
            .file("data/.wh.gone", 0, "")
            .file("data/opaque/new", 0o644, "")
            .file("data/opaque/.wh..wh..opq", 0, "")
            .link(EntryType::Symlink, "data/soft", "/data/file")
            .owned_by(70_000)
            .entry(EntryType::Link, "data/hard", 0o4754, &[], |link| {
                link.set_link_name("data/file").unwrap()
            })
            .finish();
        let config = json!({"Env": ["A=image", "B=image"], "User": "app", "WorkingDir": "/data"});
        cluster.save("full.tar", config, &[&lower, &musl, &upper]);
        let script =
            "echo $A $B $HOME $(id -u):$(id -g) $(pwd -P) * opaque/* $(cat soft) $(note /noted)
            stat -c '%u:%g %a %h' file; [ file -ef hard ]";
        let first = cluster.sh("--image full.tar --env B=own", script).finish().expect(0);
        assert_eq!(
            first.mentions("3 of 3 layers").text(),
            "image own /home/app 500:600 /data file hard opaque soft opaque/new shared kept\n70000:70000 4754 2\n"
        );
        let id = cluster.call(cluster, "sandbox create --image full.tar").finish().expect(0);
        assert_eq!(id.stderr, "");
        cluster.mayfly(&format!("sandbox kill {}", id.text())).ok();

        cluster.save("bare.tar", json!(null), &[&musl]);
        let bare = cluster.call(cluster, "run --image bare.tar -- note /noted").finish().expect(0);
        assert!(bare.text() == "kept\n" && !bare.stderr.contains("fetching"), "{}", bare.stderr);
        cluster.sh("--image bare.tar", "true").finish().expect(127);
    });
}

#[test]
fn a_batch_takes_every_kind_of_archive_and_stores_a_shared_layer_once() {
    offline(1, 2, |cluster| {
        let shared =
            Layer::of_programs(&["/bin/cat"]).file("ballast", 0o644, noise(16 << 20)).finish();
        for name in ["old", "layout", "new", "zstd"] {
            let own = Layer::default().file("name", 0o644, name).finish();
            cluster.save(&format!("{name}.tar"), json!({}), &[&shared, &own]);
        }
        // Since version 25, `docker save` writes an OCI layout with a manifest.json beside it.
        cluster.tool(
            r#"gzip -1 old.tar
            copy() { skopeo --insecure-policy copy -q "$@"; }
            copy docker-archive:layout.tar oci:layout:wanted
            umoci config --image layout:wanted --tag other --config.user 7
            copy --dest-compress-format zstd docker-archive:zstd.tar oci-archive:oci.tar
            copy --dest-oci-accept-uncompressed-layers docker-archive:new.tar oci:new
            cd new; python3 -c 'if 1:
                import json
                path = lambda blob: "blobs/" + blob["digest"].replace(":", "/")
                image = json.load(open(path(json.load(open("index.json"))["manifests"][0])))
                layers = [path(layer) for layer in image["layers"]]
                print(json.dumps([{"Config": path(image["config"]), "RepoTags": None, "Layers": layers}]))
            ' >manifest.json; tar -cf ../new.tar ."#,
        );
        cluster.build("any --image layout").refused("other, wanted");
        cluster.build("first --image old.tar.gz").ok();
        let stored = || {
            row(&cluster.list("tenant list"), json!({"name": "default"}))["in_use"]["storage_mib"]
                .as_u64()
                .unwrap()
        };
        let once = stored();

        let tasks = [
            ("old", None),
            ("layout", Some("layout:wanted")),
            ("new", Some("new.tar")),
            ("zstd", Some("oci.tar")),
        ];
        let task = |(id, image)| json!({"id": id, "image": image, "command": ["cat", "/name"]});
        let file = lines(tasks.into_iter().chain([("again", Some("./oci.tar"))]).map(task));
        let batch =
            cluster.call(cluster, "batch run --image old.tar.gz -").given(file).finish().expect(0);
        let results = by_id(&batch.text());
        tasks.iter().for_each(|&(id, _)| assert_eq!(results[id]["stdout"], id));
        assert_eq!(batch.stderr.matches("1 of 2 layers").count(), 3, "{}", batch.stderr);
        assert_eq!(cluster.list("template list").len(), 5);
        assert!(once >= 16 && stored() <= once + 1, "{once}, and then {}", stored());

        let other = cluster.tenant("other", "");
        assert!(other.list("template list").is_empty());
        other.mayfly("run --template first -- cat /name").refused("no template");
        other.mayfly("template delete first").ok();
        assert!(column(&cluster.list("template list"), "name").contains(&"first".into()));
        cluster
            .call(&other, "template build first --image old.tar.gz")
            .finish()
            .expect(0)
            .mentions("2 of 2 layers");
    });
}

#[test]
fn a_bad_layer_is_refused_each_time_and_nothing_is_named() {
    offline(1, 1, |cluster| {
        let fine = Layer::default().file("fine", 0o644, "as it was").finish();
        let vast = |header: &mut tar::Header| header.set_size(65 << 30);
        for (layer, words) in [
            (Layer::default().file("a/../../escaped", 0o644, ""), "a/../../escaped"),
            (Layer::default().link(EntryType::Link, "stolen", "../../etc/shadow"), "stolen"),
            (Layer::default().link(EntryType::Link, "dangling", "nowhere"), "dangling"),
            (
                Layer::default().entry(EntryType::Regular, "vast", 0o644, &[], vast),
                "at most 68719476736 bytes",
            ),
        ] {
            cluster.save("bad.tar", json!({}), &[&fine, &layer.finish()]);
            for _ in 0..2 {
                cluster
                    .build("bad --image bad.tar")
                    .finish()
                    .expect(1)
                    .mentions("can't use the layer")
                    .mentions(words);
            }
        }
        let mut forged =
            saved_image(json!({}), &[&Layer::default().file("a", 0o644, "genuine").finish()]);
        let at = forged.windows(7).position(|bytes| bytes == b"genuine").unwrap();
        forged[at] = b'G';
        cluster.write("forged.tar", &forged);
        cluster.build("bad --image forged.tar").refused("has been altered");
        cluster.write("short.tar", &forged[..at]);
        cluster.build("bad --image short.tar").refused("cut short");
        cluster.write("export.tar", &fine);
        cluster.build("bad --image export.tar").refused("docker export");
        cluster.build("base --image bad.tar").refused("reserved");
        assert!(cluster.list("template list").is_empty());
    });
}

#[test]
fn a_template_outlives_the_scheduler_that_took_it() {
    offline(3, 1, |cluster| {
        cluster.save("app.tar", json!({}), &[&busybox().file("kept", 0o644, "safe").finish()]);
        let leader = cluster.leader();
        cluster.call(&cluster.through(&[&leader]), "template build app --image app.tar").ok();
        // The only worker that has fetched it takes no more work.
        cluster.add_worker("w2", 1, "");
        cluster.mayfly("node cordon w1").ok();
        cluster.node(&leader).stop(Signal::KILL);
        let result = cluster.sh("--template app --json", "cat /kept").finish().expect(0).json();
        assert_eq!((&result["stdout"], &result["worker"]), (&"safe".into(), &"w2".into()));
    });
}

#[test]
fn an_image_runs_with_no_fleet() {
    as_root(|| {
        enter_loopback();
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(
            folder.path().join("app.tar"),
            saved_image(json!({}), &[&busybox().finish()]),
        )
        .unwrap();
        assert_eq!(
            mayfly("run --image app.tar -- readlink /bin/sh").in_folder(&folder).ok(),
            "busybox\n"
        );
    });
}
