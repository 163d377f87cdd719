//! Start commands and ready checks.

use serde_json::json;

use super::{busybox, offline};

#[test]
fn a_server_is_warm_at_any_size_and_a_failing_check_leaves_the_old_template() {
    offline(1, 2, |cluster| {
        cluster.save(
            "web.tar",
            json!({}),
            &[&busybox().file("www/index.html", 0o644, "served").finish()],
        );
        let build = |more: &str| cluster.build(&format!("web --image web.tar {more}"));
        let fetch = "wget -qO- 127.0.0.1:8080";
        build("")
            .args(["--start", "sleep 2; exec httpd -f -p 8080 -h /www", "--ready", fetch])
            .ok();
        let script = format!("{fetch}; echo; read _ kib _ </proc/meminfo; echo $((kib / 262144))");
        assert_eq!(cluster.sh("--template web", &script).ok(), "served\n1\n");
        assert_eq!(cluster.sh("--template web --memory 256M", &script).ok(), "served\n0\n");

        let old = cluster.list("template list");
        let never = build("--ready-timeout 2s").args([
            "--start",
            r#"["sleep", "1000"]"#,
            "--ready",
            "echo not yet; exit 1",
        ]);
        never.finish().expect(1).mentions("does not start").mentions("not yet");
        build("").args(["--start", r#"["missing"]"#]).finish().expect(1).mentions("missing");
        assert_eq!(cluster.list("template list"), old);
        assert!(cluster.list("sandbox list").is_empty());
    });
}
