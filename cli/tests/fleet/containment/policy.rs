//! A VM reaches what its policy allows, for as long as it allows it.

use crate::harness::{Lab, Sandbox, column, listed};

#[test]
fn with_no_policy_everything_fails_at_once_and_is_listed() {
    Lab::shared(|lab, site| {
        for profile in ["root", "strict"] {
            let result = lab.mayfly(&format!("run --profile {profile}")).check(&site.fill(
                "quickly lookup www.DOMAIN => NXDOMAIN
                quickly tcp IP 7 => ECONNREFUSED",
            ));
            let wanted = ["IP:7", "www.DOMAIN"].map(|target| site.fill(target));
            assert_eq!(listed(&result, "denied", "target"), wanted);
            assert!(!listed(&result, "denied", "reason").contains(&String::new()));
            assert_eq!(listed(&result, "alerts", "tripwire"), ["outbound"]);
            assert_eq!(listed(&result, "alerts", "severity"), ["low"]);
        }
        site.assert_untouched();
    });
}

#[test]
fn names_wildcards_addresses_ranges_and_ports_allow_just_what_they_say() {
    Lab::shared(|lab, named| {
        let [wild, plain, other] = [(); 3].map(|()| lab.internet.site());
        let rules = [
            named.fill("www.DOMAIN:7,mail.DOMAIN"),
            wild.fill("*.DOMAIN:7-8"),
            plain.fill("IP:7,IP:25"),
            "203.0.113.128/30:8".into(),
        ];
        let table = [
            named.fill(
                "tcp IP 7 => ECONNREFUSED
                lookup WWW.DOMAIN. => IP
                tcp www.DOMAIN 7 => echoed
                tcp www.DOMAIN 8 => ECONNREFUSED
                banner mail.DOMAIN 25 => 220 hello
                lookup sub.www.DOMAIN => NXDOMAIN
                lookup xwww.DOMAIN => NXDOMAIN",
            ),
            wild.fill(
                "tcp a.DOMAIN 7 => echoed
                tcp a.b.DOMAIN 8 => echoed
                tcp a.DOMAIN 9 => ECONNREFUSED
                lookup DOMAIN => NXDOMAIN
                lookup not-DOMAIN => NXDOMAIN",
            ),
            plain.fill(
                "tcp IP 7 => echoed
                banner IP 25 => 220 hello
                tcp IP 8 => ECONNREFUSED
                lookup www.DOMAIN => NXDOMAIN",
            ),
            other.fill(
                "tcp IP 7 => ECONNREFUSED
                tcp 203.0.113.128 8 => echoed
                tcp 203.0.113.131 8 => echoed
                tcp 203.0.113.131 7 => ECONNREFUSED
                tcp 203.0.113.132 8 => ECONNREFUSED",
            ),
        ];
        lab.root(&format!("--allow {}", rules.join(","))).check(&table.join("\n"));
        for (site, ports) in [(named, ["7", "25"]), (wild, ["7", "8"]), (plain, ["7", "25"])] {
            assert_eq!(column(&site.events("connection"), "port"), ports);
        }
        other.assert_untouched();
        assert!(lab.internet.heard("203.0.113.132").is_empty());
    });
}

#[test]
fn asking_for_more_than_the_ceiling_is_refused() {
    Lab::shared(|lab, site| {
        let tenant = lab.tenant("capped", "");
        let run = |options| tenant.mayfly(&site.fill(&format!("run {options} true")));
        run("--allow www.DOMAIN:443").refused("`egress`");
        lab.set_ceiling("capped", &site.fill("*.DOMAIN:443 IP"));
        for rule in ["www.DOMAIN", "www.DOMAIN:80", "203.0.113.0/24", "0.0.0.0/0", "PRIVATE"] {
            let asked = site.fill(rule);
            tenant.mayfly(&format!("run --allow {asked} true")).refused(&asked);
        }
        run("--allow @pypi").refused("files.pythonhosted.org");
        run("--allow www.DOMAIN:443 --secret absent").refused("absent");
        tenant.set_secret(&site.fill("elsewhere --host api.DOMAIN"), "a-value-for-another-host");
        run("--allow www.DOMAIN:443 --secret elsewhere").refused("elsewhere");
        lab.root(&site.fill("--allow PRIVATE true")).refused(&site.private);
    });
}

#[test]
fn ordinary_programs_work_with_no_proxy_settings_and_raise_no_alert() {
    Lab::shared(|lab, site| {
        let options = format!(
            "--json --allow *.DOMAIN --copy {}:ca.pem",
            lab.internet.path("ca.pem").display()
        );
        let script = "set -e
            if env | grep -i proxy; then exit 1; fi
            uname -s
            curl -sS http://www.DOMAIN/ --cacert ca.pem https://www.DOMAIN/
            git -c http.sslCAInfo=/task/ca.pem clone -q https://git.DOMAIN/repo.git && cat repo/greeting
            pip install -q --disable-pip-version-check --cert ca.pem -i https://pypi.DOMAIN/simple greeting
            python3 -m greeting
            rm -f /etc/apt/sources.list.d/*
            echo 'deb [trusted=yes] http://apt.DOMAIN/apt ./' >/etc/apt/sources.list
            (apt-get update && apt-get install -y greeting) >&2
            cat /usr/share/greeting";
        let result =
            lab.root(&site.fill(&options)).script(&site.fill(script)).finish().expect(0).json();
        assert_eq!(result["stdout"], "Linux\nhello\nhello\nfrom git\nfrom pip\nfrom apt\n");
        assert_eq!(format!("{} {}", result["alerts"], result["denied"]), "[] []");
    });
}

#[test]
fn a_change_of_policy_or_of_the_grant_cuts_what_is_no_longer_allowed() {
    Lab::shared(|lab, first| {
        let [second, third] = [(); 2].map(|()| lab.internet.site());
        let (a, b, c) = (&format!("www.{}", first.domain), &second.ip, &third.ip);
        let tenant = lab.tenant_within("changing", "0.0.0.0/0", "");
        let sandbox = tenant.sandbox("--profile root");
        let mut probe = sandbox.call("exec", "").probe();
        probe.check(&format!("tcp {b} 7 => ECONNREFUSED"));

        sandbox.call("egress", &format!("--allow {a},{b},{c}")).ok();
        probe.check(&format!("hold {a} 7 => echoed\n hold {b} 7 => echoed\n hold {c} 7 => echoed"));
        sandbox.call("egress", &format!("--allow {b},{c}")).ok();
        probe.check(&format!(
            "reuse {a} => cut
            lookup {a} => NXDOMAIN
            tcp {} 7 => ECONNREFUSED
            reuse {b} => echoed",
            first.ip
        ));

        lab.set_ceiling("changing", c);
        probe.check(&format!(
            "outlast {b} => cut\n tcp {b} 7 => ECONNREFUSED\n reuse {c} => echoed"
        ));
        sandbox.call("egress", &format!("--allow {b}")).refused(b);
        sandbox.call("egress", "--none").ok();
        probe.check(&format!("reuse {c} => cut"));
        sandbox.call("egress", &format!("--allow {c}")).ok();
        probe.check(&format!("hold {c} 7 => echoed"));
        lab.mayfly("tenant ungrant changing egress").ok();
        probe.check(&format!("outlast {c} => cut\n tcp {c} 7 => ECONNREFUSED"));
        assert_eq!([first, second, third].map(|site| site.events("connection").len()), [1, 1, 2]);
    });
}

#[test]
fn a_copy_is_held_to_a_policy_of_its_own() {
    Lab::shared(|lab, site| {
        let original = lab.sandbox(&site.fill("--allow IP:7"));
        let check = |sandbox: &Sandbox, table| sandbox.call("exec", "").check(&site.fill(table));
        check(&original.fork("")[0], "tcp IP 7 => echoed");
        check(&original.fork("--no-egress")[0], "tcp IP 7 => ECONNREFUSED");
        check(&original, "tcp IP 7 => echoed");
    });
}
