use std::net::Ipv4Addr;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::types::Secret;

fn texts(list: &str) -> Vec<String> {
    list.split_whitespace().map(Into::into).collect()
}

fn rules(list: &str) -> Rules {
    Rules::of(&canonical(&texts(list)).unwrap())
}

fn reach(own: &str, ceiling: &str) -> Reach {
    Reach { own: rules(own), ceiling: rules(ceiling) }
}

fn to(address: impl Into<Ipv4Addr>, port: u16) -> Destination {
    let address = address.into();
    Destination { address, port: Some(port), closed: closed_range(address.into()) }
}

#[test]
fn rules_have_one_spelling() {
    let written = texts("Example.COM. *.B.org:80-80 * 203.0.113.7/32:1-65535 @PyPI pypi.org:443");
    let expected =
        "*.b.org:80 0.0.0.0/0 203.0.113.7 example.com files.pythonhosted.org:443 pypi.org:443";
    assert_eq!(canonical(&written).unwrap(), texts(expected));
    for (name, _) in PRESETS {
        assert!(canonical(&[format!("@{name}")]).unwrap().len() > 1);
    }
}

#[test]
fn a_bad_rule_is_told_what_to_write() {
    for (text, advice) in [
        ("https://a.com", "no scheme"),
        ("a.com/simple", "no path"),
        ("10.1.2.3/8", "10.0.0.0/8 for the range"),
        ("10.0.0.0/33", "/0 to /32"),
        ("2001:db8::1", "IPv6"),
        ("a.com:0", "1 to 65535"),
        ("a.com:90-80", "LOW-HIGH"),
        ("a.*.com", "*.NAME"),
        ("010.0.0.1", "IPv4 address"),
        ("", "a name"),
        ("bücher.de", "xn--"),
        ("pypi", "write @pypi"),
        ("@pip", "@pypi"),
    ] {
        let refusal = canonical(&[text.into()]).unwrap_err().0;
        assert!(refusal.contains(advice), "{text}: {refusal}");
    }
}

#[test]
fn a_grant_opens_only_the_closed_range_that_it_lies_in() {
    let granted = "* 10.1.0.0/16 169.254.0.0/16";
    assert!(reach("10.1.2.0/24", granted).by_address(to([10, 1, 2, 3], 80)));
    assert!(reach("db.corp", granted).by_name("db.corp", to([10, 1, 2, 3], 80)));
    assert!(!reach("db.corp", granted).by_name("db.corp", to([10, 2, 2, 3], 80)));
    assert!(!reach("*", granted).by_address(to([10, 1, 2, 3], 80)));
    assert!(!reach("*", granted).by_name("any.org", to([10, 1, 2, 3], 80)));
    assert!(!reach("169.254.0.0/16", granted).by_address(to([169, 254, 169, 254], 80)));
    assert_eq!(
        rules("a.org 10.2.0.0/16").beyond(&rules(granted)).unwrap().to_string(),
        "10.2.0.0/16"
    );
}

#[test]
fn a_secret_goes_only_with_its_methods_and_below_its_paths() {
    let secret = Secret {
        name: "key".into(),
        hosts: texts("api.example.com"),
        header: "X-Key".into(),
        methods: texts("get"),
        paths: texts("/v1/*"),
        ..Secret::default()
    };
    let secret = secret.resolved(b"value").unwrap();
    assert!(secret.applies_to("GET", "/v1") && secret.applies_to("GET", "/v1/a%2Fb"));
    for path in [
        "/",
        "/v10",
        "/V1",
        "/v1/../admin",
        "/v1/%2E%2e/admin",
        "/v1/%252e%252e/a",
        "/v1/%%32e%2%65/a",
        "/v1/%u002e%u002e/a",
        "/v1/..;/a",
        "//v1",
    ] {
        assert!(!secret.applies_to("GET", path), "{path}");
    }
    assert!(!secret.applies_to("POST", "/v1"));
    assert!(!Secret::default().applies_to("TRACE", "/"));
    assert!(!secret.clone().resolved(b"two\nlines").unwrap_err().0.contains("two"));
    assert!(Secret { hosts: texts("*"), ..secret }.resolved(b"value").is_err());
}

#[test]
fn a_mangled_path_gets_a_secret_only_if_no_decoding_leads_it_upwards() {
    let secret = Secret { paths: texts("/v1/"), ..Secret::default() };
    let decode = |path: &[u8]| Vec::from_iter(percent_encoding::percent_decode(path));
    let samples = ["/v1/a.b/%41%2F", "/v1/%2e%2E/%5c", "/v1/.%252e/", "/v1/.%%32%65/"];
    mayfly_fuzz::fuzz(20_000, &samples, |path| {
        if str::from_utf8(path).is_ok_and(|path| secret.applies_to("GET", path)) {
            let read = format!("{}/", String::from_utf8_lossy(&decode(&decode(path))));
            assert!(read.starts_with("/v1/") && !read.contains("..") && !read.contains('\\'));
        }
    });
}

fn less(own: &str, denied: &str, ceiling: &str) -> Result<String, Invalid> {
    let denied = Vec::from_iter(texts(denied).iter().map(|range| range.parse().unwrap()));
    Ok(canonical(&rules(own).without(&denied, &rules(ceiling))?)?.join(" "))
}

#[test]
fn everywhere_less_a_range_still_resolves_names_but_not_into_it() {
    let left = reach(&less("*:443", "203.0.113.7/32", "*:443").unwrap(), "*:443");
    assert!(left.own.beyond(&left.ceiling).is_none() && left.may_look_up("a.org"));
    assert!(left.own.overlaps(&rules("a.org")));
    assert!(left.by_name("a.org", to([203, 0, 113, 6], 443)));
    assert!(!left.by_name("a.org", to([203, 0, 113, 6], 80)));
    assert!(!left.by_name("a.org", to([203, 0, 113, 7], 443)));
    assert!(!left.by_name("a.org", Destination { closed: None, ..to([198, 18, 0, 1], 443) }));
    assert!(rules("@lookups").beyond(&rules("*.org 203.0.113.0/24")).is_some());
    assert!(rules("a.org").beyond(&rules("@lookups")).is_some());
}

#[test]
fn a_name_loses_a_range_only_if_it_could_never_lead_there() {
    assert_eq!(less("a.org *", "0.0.0.0/0", "*").unwrap(), "");
    assert_eq!(less("a.org *", "10.0.0.0/8", "*").unwrap(), "0.0.0.0/0 a.org");
    for (denied, ceiling) in [("203.0.113.0/24", "*"), ("10.0.0.0/8", "* 10.1.0.0/16")] {
        assert!(less("a.org", denied, ceiling).unwrap_err().0.contains("a.org is allowed"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_subtraction_takes_away_the_denied_addresses_and_changes_nothing_else(
        own in any_range(),
        denied in prop::collection::vec(any_range(), 0..4),
        addresses in prop::collection::vec(any_address(), 64),
    ) {
        let (own, ceiling) = (own.to_string(), "* 10.0.0.0/8 127.0.0.0/8 172.16.0.0/12");
        let left = rules(&own).without(&denied, &rules(ceiling)).unwrap().join(" ");
        let (before, after) = (reach(&own, ceiling), reach(&left, ceiling));
        for address in addresses {
            let is_denied = denied.iter().any(|range| range.contains(&address));
            let to = to(address, 80);
            prop_assert_eq!(after.by_address(to), before.by_address(to) && !is_denied);
        }
    }
}

/// Few labels, ranges and ports, so that rules and destinations often meet.
fn any_name() -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(vec!["a", "b", "ab"]), 1..4)
        .prop_map(|labels| labels.join("."))
}

fn any_address() -> impl Strategy<Value = Ipv4Addr> {
    let starts =
        vec![[10, 0], [11, 0], [127, 0], [169, 254], [172, 16], [172, 32], [192, 168], [203, 0]];
    (prop::sample::select(starts), 0u8..2, 0u8..4)
        .prop_map(|([a, b], c, d)| Ipv4Addr::new(a, b, c, d))
}

fn any_range() -> impl Strategy<Value = Ipv4Net> {
    (any_address(), prop::sample::select(vec![0, 1, 7, 8, 12, 16, 24, 31, 32]))
        .prop_map(|(address, prefix)| Ipv4Net::new(address, prefix).unwrap().trunc())
}

fn any_rule() -> impl Strategy<Value = String> {
    let range = any_range().prop_map(|range| range.to_string());
    let hosts = prop_oneof![any_name(), any_name().prop_map(|name| format!("*.{name}")), range];
    (hosts, prop::sample::select(vec!["", ":1", ":2", ":2-3"]))
        .prop_map(|(hosts, ports)| hosts + ports)
}

fn any_rules() -> impl Strategy<Value = String> {
    prop::collection::vec(any_rule(), 0..5).prop_map(|rules| rules.join(" "))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4096, rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn any_text_is_refused_or_reads_back_the_same(bytes in prop::collection::vec(prop::sample::select(b"aB1.0*:/-@ ".to_vec()), 0..12)) {
        if let Ok(once) = canonical(&[String::from_utf8(bytes).unwrap()]) {
            prop_assert_eq!(canonical(&once).unwrap(), once);
        }
    }

    #[test]
    fn a_name_matches_label_by_label(parent in any_name(), name in any_name()) {
        let labels = |name: &str| name.rsplit('.').map(String::from).collect::<Vec<_>>();
        let is_below = name != parent && labels(&name).starts_with(&labels(&parent));
        prop_assert_eq!(rules(&format!("*.{parent}")).has_name(&name, None), is_below);
        prop_assert_eq!(rules(&parent).has_name(&name, None), name == parent);
    }

    #[test]
    fn a_public_ceiling_opens_no_private_address(own in any_rules(), name in any_name(), address in any_address(), port in 1u16..5) {
        let is_public = !(address.is_private() || address.is_loopback() || address.is_link_local());
        let (asked, all) = (reach(&own, "* 0.0.0.0/1 128.0.0.0/1"), reach("*", "*"));
        prop_assert!(is_public || !asked.by_address(to(address, port)) && !asked.by_name(&name, to(address, port)));
        prop_assert_eq!(all.by_address(to(address, port)), is_public);
    }

    #[test]
    fn nothing_is_reached_beyond_either_list(own in any_rules(), ceiling in any_rules(), name in any_name(), address in any_address(), port in 1u16..5) {
        let both = reach(&own, &ceiling);
        for one in [&own, &ceiling].map(|list| rules(list)) {
            let is_listed = |text: String| one.covers(&text.parse().unwrap());
            let [has_address, has_name] = [address.to_string(), name.clone()].map(|host| is_listed(format!("{host}:{port}")));
            prop_assert!(!both.by_address(to(address, port)) || has_address);
            prop_assert!(!both.by_name(&name, to(address, port)) || has_name);
        }
    }

    #[test]
    fn a_ceiling_takes_nothing_public_from_a_rule_that_it_covers(own in any_rule(), ceiling in any_rules(), name in any_name(), address in any_address(), port in 1u16..5) {
        let to = to(address, port);
        if rules(&own).beyond(&rules(&ceiling)).is_none() && to.closed.is_none() {
            let (alone, capped) = (reach(&own, "*"), reach(&own, &ceiling));
            prop_assert_eq!(alone.by_address(to), capped.by_address(to));
            prop_assert_eq!(alone.by_name(&name, to), capped.by_name(&name, to));
        }
    }
}
