//! An allowed name leads to nothing else.

use serde_json::json;

use crate::harness::{Lab, ROUTER, column, listed, row};

#[test]
fn the_resolver_hears_only_of_allowed_names_and_only_for_their_addresses() {
    Lab::shared(|lab, site| {
        lab.root(&site.fill("--allow www.DOMAIN")).check(&site.fill(&format!(
            "lookup stolen-data.DOMAIN => NXDOMAIN
            lookup stolen-data.www.DOMAIN => NXDOMAIN
            query 169.254.0.1 stolen-data.DOMAIN 16 => code 3, 0 answers
            query 169.254.0.1 www.DOMAIN 16 => code 0, 0 answers
            query 169.254.0.1 www.DOMAIN 28 => code 0, 0 answers
            fails query {ROUTER} stolen-data.DOMAIN 1 => failed
            lookup www.DOMAIN => IP"
        )));
        assert_eq!(
            site.log(),
            [json!({"kind": "lookup", "to": site.fill("www.DOMAIN"), "type": 1})]
        );
    });
}

#[test]
fn another_name_on_the_same_server_is_out_of_reach() {
    Lab::shared(|lab, site| {
        let elsewhere = lab.internet.site();
        let far = elsewhere.fill("www.DOMAIN");
        let result =
            lab.root(&site.fill(&format!("--allow www.DOMAIN,{far}"))).check(&site.fill(&format!(
                "https www.DOMAIN www.DOMAIN => 200
            https www.DOMAIN other.DOMAIN => cut
            https www.DOMAIN => cut
            https www.DOMAIN {far} => cut
            http www.DOMAIN www.DOMAIN www.DOMAIN:80 => 200 200
            http www.DOMAIN other.DOMAIN => 403
            http www.DOMAIN www.DOMAIN other.DOMAIN => 200 403
            http www.DOMAIN {far} => 403
            tcp www.DOMAIN 443 => cut"
            )));
        assert_eq!(column(&site.events("hello"), "name"), [site.fill("www.DOMAIN")]);
        let requests = site.events("request");
        let hosts = column(requests.iter().map(|request| &request["headers"]), "host");
        assert_eq!(hosts.join(" "), site.fill("www.DOMAIN www.DOMAIN www.DOMAIN:80 www.DOMAIN"));
        row(
            result["alerts"].as_array().unwrap(),
            json!({"tripwire": "disguise", "severity": "medium"}),
        );
        assert!(result["denied"].to_string().contains(&site.fill("other.DOMAIN")), "{result}");
        assert_eq!(listed(&result, "alerts", "tripwire"), ["disguise"]);
    });
}
