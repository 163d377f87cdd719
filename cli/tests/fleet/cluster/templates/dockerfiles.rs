//! Builds in VMs, and their cache.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::offline;
use super::registries::with_busybox;
use crate::harness::{Cluster, as_root, eventually};

const DOCKERFILE: &str = r#"
ARG BASE=localhost:5000/busybox
FROM $BASE AS tools
ARG WORD
COPY recipe /
RUN echo said-$WORD; mkdir /out; tr -d ' ' </recipe >/out/made; ln /out/made /out/twin

FROM never/pulled AS unused

FROM $BASE
ENV PATH=/opt:$PATH PLACE="two words"
USER app
WORKDIR /home/app
COPY --from=tools --chown=app /out/ out/
COPY --chmod=604 src/ ./
ADD bundle.tar.xz /opt/
COPY <<END /opt/note
in $PLACE
END
RUN <<END
#!/bin/sh -e
cat /proc/sys/kernel/random/uuid >stamp
rm gone
END
"#;

/// The lines of the steps that ran in a VM, from a build's progress.
fn ran(stderr: &str) -> Vec<u32> {
    let steps = stderr.lines().filter(|line| !line.ends_with("(cached)"));
    let steps = steps.filter_map(|line| line.split_once("] line ")?.1.split_once(": "));
    let steps = steps.filter(|(_, step)| !step.starts_with("ENV") && !step.starts_with("USER"));
    steps.map(|(line, _)| line.parse().unwrap()).collect()
}

fn vms_started(cluster: &Cluster) -> usize {
    cluster.mayfly("audit --kind started --json").ok().matches("\"started\"").count()
}

#[test]
fn stages_are_built_in_one_vm_at_a_time_and_cached_by_content() {
    offline(1, 1, |cluster| {
        let _registry = with_busybox(cluster);
        cluster.write("app/Dockerfile", DOCKERFILE);
        cluster.write("app/.dockerignore", "**/*.log\n!src/keep.log");
        for name in ["recipe", "src/main", "src/gone", "src/a.log", "src/keep.log", "hello"] {
            cluster.write(&format!("app/{name}"), "v1");
        }
        cluster.tool("cd app; ln -s /etc/passwd src/link; tar -cJf bundle.tar.xz --owner 7 hello");
        let build = |more: &str| {
            cluster.build(&format!("app --dockerfile app/Dockerfile --build-arg WORD=hi {more}"))
        };
        build("").refused("root");
        cluster.grant("default", "root");
        let first = build("").finish().expect(0).mentions("\nsaid-hi\n");
        assert_eq!(
            (&*first.text(), ran(&first.stderr)),
            ("app\n", vec![5, 6, 13, 14, 15, 16, 17, 20])
        );
        let script = "echo $PATH | tr : ' ' | { read first _; echo $first; }; cat /opt/note; echo * $(readlink link)
            stat -c '%n %u %a %h' main out/made /opt/hello; stat -c %u stamp; [ ! -e /recipe ]";
        assert_eq!(
            cluster.sh("--template app", script).ok(),
            "/opt\nin two words\nkeep.log link main out stamp /etc/passwd\n\
             main 0 604 1\nout/made 500 644 2\n/opt/hello 7 644 1\n500\n"
        );

        let before = vms_started(cluster);
        cluster.tool("touch app/recipe app/src/main; echo changed >app/src/a.log");
        let timed = || {
            let began = Instant::now();
            assert_eq!(ran(&build("").finish().expect(0).stderr), [0; 0]);
            began.elapsed()
        };
        // The best of three, as other tests share the machine.
        let best = [timed(), timed(), timed()].into_iter().min().unwrap();
        assert!(best < Duration::from_secs(1), "{best:?}");
        assert!(before > 0 && vms_started(cluster) == before);

        cluster.write("app/recipe", "v 1");
        assert_eq!(
            ran(&build("").finish().expect(0).stderr),
            [5, 6],
            "its stage makes the same files"
        );
        cluster.write("app/src/main", "v2");
        assert_eq!(ran(&build("").finish().expect(0).stderr), [15, 16, 17, 20]);
        assert_eq!(cluster.sh("--template app", "cat main").ok(), "v2");
        assert_eq!(ran(&build("--target tools --no-cache").finish().expect(0).stderr), [5, 6]);
    });
}

#[test]
fn steps_obey_the_policy_and_a_broken_build_keeps_only_its_finished_steps() {
    as_root(|| {
        let (internet, mut cluster) = Cluster::online(1, "");
        cluster.add_worker("w1", 1, &internet.options());
        cluster.grant("default", "root");
        let (site, _registry) = (internet.site(), with_busybox(&cluster));
        let steps = "FROM localhost:5000/busybox\nRUN echo one >/one\nRUN nc www.DOMAIN 25 </dev/null >/heard";
        cluster.write("Dockerfile", site.fill(steps));
        let build = |options: &str| {
            cluster.build(&site.fill(&format!("app --dockerfile Dockerfile {options}")))
        };
        let denied = build("--allow other.DOMAIN").finish().expect(1).mentions("line 3: RUN nc");
        denied.mentions(&site.fill("add --allow www.DOMAIN")).mentions("exited with 1");
        assert!(site.log().is_empty() && cluster.list("sandbox list").is_empty());
        assert!(cluster.list("template list").is_empty());

        cluster.write(
            "Dockerfile",
            site.fill(&format!("{steps}\nRUN nc www.DOMAIN 7 </one; sleep 1000")),
        );
        let mut stuck = build("--allow www.DOMAIN").spawn();
        eventually("the last step runs", || {
            stuck.has_ended() || site.events("connection").iter().any(|event| event["port"] == 7)
        });
        stuck.signal(Signal::INT);
        assert_eq!(ran(&stuck.finish().expect(130).stderr), [3, 4]);
        assert!(cluster.list("sandbox list").is_empty());

        cluster.write("Dockerfile", site.fill(steps));
        assert_eq!(ran(&build("").finish().expect(0).stderr), [0; 0]);
        assert!(cluster.sh("--template app", "cat /one /heard").ok().starts_with("one\n220 hello"));
    });
}

#[test]
#[ignore = "copies all of `base`"]
fn a_dockerfile_can_start_from_base() {
    offline(1, 1, |cluster| {
        cluster.grant("default", "root");
        cluster.write(
            "Dockerfile",
            "FROM base\nRUN python3 - <<END\nopen('/made', 'w').write('by python')\nEND",
        );
        cluster.build("app --dockerfile .").finish().expect(0).mentions("copying `base`");
        assert_eq!(
            cluster.sh("--template app", "python3 -c 'print(open(\"/made\").read())'").ok(),
            "by python\n"
        );
        assert!(
            cluster.build("app --dockerfile .").finish().expect(0).says("(cached)").text()
                == "app\n"
        );
    });
}
