//! Secrets reach their hosts, and nowhere else.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::UNIX_EPOCH;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use crate::harness::{Footprint, Lab, Site, eventually, files_holding, row, tool};

/// Parsing the whole bundle is most of what a curl costs, so this has it trust the worker alone.
const PRELUDE: &str = "export CURL_CA_BUNDLE=$NODE_EXTRA_CA_CERTS
    status() { curl -s -o /dev/null -w '%{http_code} ' \"$@\" || true; }";

/// Each request that a site has had, with this header's value.
fn carried(site: &Site, header: &str) -> Vec<String> {
    let describe = |request: &Value| {
        let parts = [&request["method"], &request["path"], &request["headers"][header]];
        parts.map(|part| part.as_str().unwrap_or("-")).join(" ")
    };
    site.events("request").iter().map(describe).collect()
}

#[test]
fn a_secret_is_added_only_where_its_rules_say_and_over_verified_tls() {
    Lab::shared(|lab, site| {
        let words = "ruled --host api.DOMAIN --host forged.DOMAIN --host *.deep.DOMAIN --method GET --method POST --path /v1";
        lab.set_secret(&site.fill(words), "first-value\n");
        let sandbox = lab.sandbox(&site.fill("--profile root --allow *.DOMAIN --secret ruled"));
        let script = format!(
            "{PRELUDE}
            status -H 'Authorization: mine' https://api.DOMAIN/v1
            status -d body https://api.DOMAIN/v1/items
            status -X DELETE https://api.DOMAIN/v1/items
            status https://api.DOMAIN/v10
            status http://api.DOMAIN/v1/plain
            status -k https://www.DOMAIN/v1/unbound
            status https://forged.DOMAIN/v1/forged
            status https://misnamed.deep.DOMAIN/v1/misnamed
            status -H 'Host: other.test' https://api.DOMAIN/v1/fronted
            status -H 'Connection: upgrade' -H 'Upgrade: websocket' https://api.DOMAIN/v1/upgrade"
        );
        assert_eq!(
            sandbox.exec("", &site.fill(&script)).ok(),
            "200 200 200 200 200 200 502 502 403 403 "
        );
        let wanted = [
            "GET /v1 Bearer first-value",
            "POST /v1/items Bearer first-value",
            "DELETE /v1/items -",
            "GET /v10 -",
            "GET /v1/plain -",
            "GET /v1/unbound -",
        ];
        assert_eq!(carried(&site, "authorization"), wanted);

        let script = "curl -sk --path-as-is https://api.DOMAIN/v1/{..,%2e%2e}/admin";
        sandbox.exec("", &site.fill(script)).finish();
        assert!(
            carried(&site, "authorization")[wanted.len()..]
                .iter()
                .all(|request| request.ends_with(" -"))
        );

        let ends_up = |wanted: &str| {
            eventually(wanted, || {
                sandbox.exec("", &site.fill("curl -s https://api.DOMAIN/v1 -k")).ok();
                carried(&site, "authorization").last().unwrap() == wanted
            });
        };
        lab.set_secret(&site.fill(words), "second-value");
        ends_up("GET /v1 Bearer second-value");
        lab.mayfly("secret delete ruled").ok();
        ends_up("GET /v1 -");
    });
}

#[test]
fn a_value_is_blanked_when_echoed_and_is_kept_nowhere() {
    // Its start is the same in JSON and in a URL, and its end is not.
    const CORE: &str = "k7Qw2ZpX9vLm4Rt8";
    Lab::shared(|lab, site| {
        let value = format!("{CORE}/+\"=end");
        lab.set_secret(&site.fill("hidden-one --host api.DOMAIN"), &value);
        let sandbox =
            lab.sandbox(&site.fill("--profile root --allow api.DOMAIN --secret hidden-one"));
        let script = format!(
            "{PRELUDE}
            curl -sS -i --compressed -r 0-20 https://api.DOMAIN/{{echo,drip}} | tee /dev/shm/seen seen
            status https://api.DOMAIN/gzip; sync"
        );
        let seen = sandbox.exec("", &site.fill(&script)).ok();
        assert_eq!(
            carried(&site, "authorization")[..2],
            ["echo", "drip"].map(|path| format!("GET /{path} Bearer {value}"))
        );
        assert!(site.events("request").iter().all(|request| {
            request["headers"]["range"].is_null()
                && !request["headers"].to_string().contains("gzip")
        }));
        let blank = format!("<Bearer {}>", "*".repeat(value.len()));
        assert!(seen.matches(&blank).count() == 2 && seen.ends_with("502 "), "{seen}");
        assert_eq!(
            seen.lines().filter(|line| line.starts_with('<') && line.contains("********")).count(),
            10,
            "{seen}"
        );
        let encoded = [value.clone(), format!("Bearer {value}")]
            .map(|text| BASE64_STANDARD.encode(text)[12..24].to_owned());
        let spellings = [CORE, &encoded[0], &encoded[1]];
        assert!(!spellings.iter().any(|spelling| seen.contains(spelling)), "{seen}");

        let kept = lab.internet.path("kept");
        fs::create_dir(&kept).unwrap();
        sandbox.call("quarantine", "").ok();
        sandbox.call("evidence", "--save evidence.tar").in_folder(&kept).ok();
        for words in ["scheduler backup backup", "audit export export"] {
            lab.mayfly(words).in_folder(&kept).ok();
        }
        let listings = ["audit", "secret list", "tenant list", "sandbox list", "inventory"];
        fs::write(
            kept.join("listings"),
            listings.map(|words| lab.mayfly(&format!("{words} --json")).ok()).concat(),
        )
        .unwrap();
        let places = [&*kept, &lab.fleet.path(".."), &Footprint::of(&lab.fleet).home];
        // grep takes each line for a pattern.
        assert_eq!(files_holding(&spellings.join("\n"), &[], &places), [] as [PathBuf; 0]);

        // The same search finds what is there.
        assert_eq!(files_holding(&blank, &[], &[&kept]), [kept.join("evidence.tar")]);
        assert_eq!(files_holding("hidden-one", &["--exclude=*.tar"], &[&kept]).len(), 3);
        assert!(!files_holding("hidden-one", &[], &[&lab.fleet.path("scheduler-1")]).is_empty());
        sandbox.call("evidence", "--delete").ok();
    });
}

#[test]
fn an_identity_token_names_its_caller_and_is_signed_by_a_published_key() {
    Lab::shared(|lab, site| {
        lab.mayfly(&site.fill("secret set whoami --identity --host api.DOMAIN")).ok();
        lab.set_secret(&site.fill("login --host git.DOMAIN --basic bot"), "a-password");
        lab.set_secret(&site.fill("keyed --host git.DOMAIN --header X-Api-Key"), "an-api-key");
        // In the strict profile, and with Python's own idea of whom to trust.
        let script = "curl -sS https://api.DOMAIN/
            python3 -c 'import urllib.request as r; r.urlopen(\"https://git.DOMAIN/\")'";
        let options = "run --json --agent coder --allow *.DOMAIN --secret whoami --secret login --secret keyed";
        let result =
            lab.mayfly(&site.fill(options)).script(&site.fill(script)).finish().expect(0).json();
        let requests = carried(&site, "authorization");
        assert_eq!(
            requests[1],
            format!("GET / Basic {}", BASE64_STANDARD.encode("bot:a-password"))
        );
        assert_eq!(carried(&site, "x-api-key"), ["GET / -", "GET / an-api-key"]);

        let decode = |text: &str| BASE64_URL_SAFE_NO_PAD.decode(text).unwrap();
        let (signed, signature) =
            requests[0].strip_prefix("GET / Bearer ").unwrap().rsplit_once('.').unwrap();
        let [header, claims] = <[&str; 2]>::from(signed.split_once('.').unwrap())
            .map(|part| serde_json::from_slice::<Value>(&decode(part)).unwrap());
        let wanted = json!({
            "iss": "mayfly", "sub": result["id"], "tenant": "default", "agent": "coder", "aud": site.fill("api.DOMAIN"),
        });
        row(std::slice::from_ref(&claims), wanted);
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
        assert!((now..=now + 300).contains(&claims["exp"].as_u64().unwrap()), "{claims}");

        let keys = lab.mayfly("secret jwks").finish().expect(0).json();
        let key =
            row(keys["keys"].as_array().unwrap(), json!({"kid": header["kid"], "crv": "Ed25519"}));
        assert_eq!(header["alg"], "EdDSA");
        let der = [
            b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00",
            &*decode(key["x"].as_str().unwrap()),
        ]
        .concat();
        for (name, data) in
            [("key.der", der), ("signed", signed.into()), ("signature", decode(signature))]
        {
            fs::write(lab.internet.path(name), data).unwrap();
        }
        let verify = "pkeyutl -verify -pubin -keyform DER -inkey key.der -rawin -in signed -sigfile signature";
        tool(Command::new("openssl").args(verify.split(' ')).current_dir(lab.internet.path("")));
    });
}
