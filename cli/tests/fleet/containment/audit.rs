//! What can be told once a VM has gone.

use serde_json::{Value, json};

use crate::harness::{Lab, column, isolation, row};

#[test]
fn the_log_tells_who_ran_what_and_all_that_it_tried() {
    Lab::shared(|lab, site| {
        let tenant = lab.tenant_within("watched", &site.fill("*.DOMAIN"), "");
        let key = lab.list("tenant key list watched").remove(0)["id"].take();
        tenant.set_secret(&site.fill("token --host api.DOMAIN"), "a-watched-value");
        let script = site.fill("curl -s https://api.DOMAIN/bytes/5000 http://IP:8/ http://other.DOMAIN/ >/dev/null; exit 3");
        let options = site.fill("--json --agent scout --allow api.DOMAIN:443 --secret token");
        let result = tenant.root(&options).script(&script).finish().expect(3).json();

        let id = result["id"].as_str().unwrap();
        let events = tenant.list(&format!("audit --id {id}"));
        for wanted in [
            json!({
                "kind": "started", "tenant": "watched", "key": key, "agent": "scout", "argv": ["bash", "-c", script],
                "template": "base", "profile": "root", "kernel": result["kernel"], "worker": "worker-1",
                "isolation": isolation(), "allow": [site.fill("api.DOMAIN:443")], "secrets": ["token"],
            }),
            json!({"kind": "lookup", "target": site.fill("api.DOMAIN"), "addresses": [site.ip]}),
            json!({"kind": "connection", "target": site.fill("api.DOMAIN:443")}),
            json!({"kind": "secret", "detail": "token"}),
            json!({"kind": "lookup", "target": site.fill("other.DOMAIN"), "denied": true, "severity": "low"}),
            json!({"kind": "ended", "outcome": "exited", "exit_code": 3}),
        ] {
            row(&events, wanted);
        }
        assert!(row(&events, json!({"kind": "transfer"}))["bytes_in"].as_u64().unwrap() > 5000);
        assert_eq!(events.last().unwrap()["kind"], "ended");
        let denied = tenant.list("audit --agent scout --denied");
        assert_eq!(column(&denied, "kind"), ["connection", "lookup"]);
        assert!(denied[0]["target"].as_str().unwrap().ends_with(":8"));
        assert!(tenant.list("audit --severity medium").is_empty());

        let sandbox = tenant.sandbox("--profile root");
        sandbox.exec("", "echo typed").ok();
        sandbox.call("egress", &site.fill("--allow www.DOMAIN")).ok();
        sandbox.kill().ok();
        let events = lab.list("audit --tenant watched");
        row(
            &events,
            json!({"kind": "command", "id": sandbox.id, "key": key, "argv": ["bash", "-c", "echo typed"]}),
        );
        row(
            &events,
            json!({"kind": "policy", "id": sandbox.id, "key": key, "allow": [site.fill("www.DOMAIN")]}),
        );
        let admin = lab.list("tenant key list default").remove(0)["id"].take();
        let has = |key: &Value, word: &str| {
            events.iter().any(|event| {
                event["kind"] == "admin" && event["key"] == *key && event.to_string().contains(word)
            })
        };
        assert!(
            has(&admin, &site.fill("*.DOMAIN")) && has(&admin, "root") && has(&key, "token"),
            "{events:#?}"
        );

        let outsider = lab.tenant("outsider", "");
        assert!(!outsider.mayfly("audit --json").ok().contains("watched"));
        for filter in ["--tenant watched".into(), format!("--id {id}")] {
            assert!(
                !outsider.mayfly(&format!("audit --json {filter}")).finish().text().contains(id)
            );
        }
    });
}
