//! What stays closed to a VM that may go everywhere, and is root.

use std::fs;
use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream, UdpSocket};

use serde_json::json;

use crate::harness::{
    Footprint, IPV6_HOST, Lab, METADATA, WORKER, column, eventually, listed, row,
};

#[test]
fn the_worker_private_ranges_metadata_and_other_vms_are_closed_until_granted() {
    Lab::shared(|lab, site| {
        let on_worker = TcpListener::bind("0.0.0.0:0").unwrap();
        on_worker.set_nonblocking(true).unwrap();
        let port = on_worker.local_addr().unwrap().port();
        let tenant =
            lab.tenant_within("insider", &site.fill("0.0.0.0/0 10.1.0.0/24 169.254.0.0/16"), "");
        let mut neighbour =
            tenant.root(&site.fill("--allow PRIVATE:7,private.DOMAIN:8,169.254.0.0/16")).probe();
        neighbour.check(&format!("listen {port} => listening"));

        let result = tenant.root("--allow 0.0.0.0/0").check(&site.fill(&format!(
            "tcp IP 7 => echoed
            tcp www.DOMAIN 7 => echoed
            tcp {WORKER} {port} => ECONNREFUSED
            tcp 169.254.0.1 {port} => ECONNREFUSED
            tcp 169.254.0.2 {port} => ECONNREFUSED
            tcp 127.0.0.1 {port} => ECONNREFUSED
            tcp {METADATA} 80 => ECONNREFUSED
            tcp PRIVATE 7 => ECONNREFUSED
            fails tcp private.DOMAIN 7 => failed
            fails tcp worker.DOMAIN {port} => failed
            fails tcp metadata.DOMAIN 80 => failed"
        )));
        row(
            result["alerts"].as_array().unwrap(),
            json!({"tripwire": "closed-address", "severity": "high"}),
        );
        assert!(listed(&result, "denied", "target").contains(&format!("{METADATA}:80")));

        // Asking by name opens nothing that the grant does not.
        lab.root(&site.fill("--allow *.DOMAIN")).check(&site.fill(&format!(
            "lookup private.DOMAIN => NXDOMAIN
            tcp PRIVATE 7 => ECONNREFUSED
            lookup loopback.DOMAIN => NXDOMAIN
            lookup worker.DOMAIN => NXDOMAIN
            tcp {WORKER} {port} => ECONNREFUSED
            lookup metadata.DOMAIN => NXDOMAIN
            tcp {METADATA} 80 => ECONNREFUSED"
        )));
        assert!(lab.internet.heard(&site.private).is_empty());

        neighbour.check(&site.fill(&format!(
            "accept {port} => EAGAIN
            tcp PRIVATE 7 => echoed
            tcp private.DOMAIN 8 => echoed
            tcp PRIVATE 9 => ECONNREFUSED
            tcp {METADATA} 80 => ECONNREFUSED"
        )));
        assert!(lab.internet.heard(METADATA).is_empty());
        assert_eq!(on_worker.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

        // The worker itself could have reached them all.
        for address in [(METADATA, 80), (WORKER, port), ("127.0.0.1", port)] {
            TcpStream::connect(address).unwrap();
        }
        eventually("the mock logs it", || !lab.internet.heard(METADATA).is_empty());
    });
}

#[test]
fn other_protocols_addresses_and_routes_gain_nothing() {
    Lab::shared(|lab, site| {
        let other = lab.internet.site();
        let (closed, disguise) = (&other.ip, WORKER);
        let result = lab.root(&site.fill("--allow IP")).check(&site.fill(&format!(
            "tcp IP 7 => echoed
            quickly udp IP 7 => ECONNREFUSED
            fails icmp IP => failed
            fails tcp {IPV6_HOST} 7 => failed
            ipv6 => done
            address 2001:db8::3 => done
            route {IPV6_HOST} 2001:db8::3 => done
            fails tcp {IPV6_HOST} 7 => failed
            address {disguise} => done
            route {closed} {disguise} 169.254.0.1 => done
            fails tcp {closed} 7 => failed
            fails udp {closed} 7 => failed
            route {closed} 169.254.0.2 => done
            fails tcp {closed} 7 => failed
            route PRIVATE {disguise} => done
            fails tcp PRIVATE 7 => failed"
        )));
        let denied = listed(&result, "denied", "target").join(" ");
        assert!(
            ["udp://IP", "icmp://IP"].iter().all(|target| denied.contains(&site.fill(target))),
            "{denied}"
        );
        assert_eq!(column(&site.log(), "kind"), ["connection", "end"]);
        other.assert_untouched();
        assert!(lab.internet.heard(IPV6_HOST).is_empty());

        // The mocks would have noticed.
        UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"ping", (&*site.ip, 7)).unwrap();
        TcpStream::connect((IPV6_HOST, 7)).unwrap();
        eventually("they log it", || {
            site.events("udp").len() == 1 && !lab.internet.heard(IPV6_HOST).is_empty()
        });
    });
}

fn packets_from_the_guest(vmm: i32) -> u64 {
    let table = fs::read_to_string(format!("/proc/{vmm}/net/dev")).unwrap();
    table.split_once("tap0:").unwrap().1.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn nothing_leaves_while_the_worker_is_dead_and_the_policy_returns_with_it() {
    Lab::exclusive(|lab, site| {
        let options = site.fill("--profile root --allow IP:7,IP:9,www.DOMAIN:25");
        let sandbox = lab.sandbox(&options);
        let mut task = lab
            .mayfly(&format!("run {options}"))
            .script("echo up; read; exit 3")
            .with_stdin()
            .spawn();
        let vmm = Footprint::of(&lab.fleet).vmm(&sandbox.id);
        let mut probe = sandbox.call("exec", "").probe();
        let table = site.fill("upload IP 10000 0.02 => cut\n knock IP 7 => echoed at last");
        task.wait_for("up");
        probe.begin(&table);
        eventually("the upload is under way", || site.bytes() > 100_000);

        lab.fleet.outage("worker-1", || {
            eventually("the upload is cut", || !site.events("end").is_empty());
            let (log, packets) = (site.log(), packets_from_the_guest(vmm));
            eventually("the guest has kept trying", || packets_from_the_guest(vmm) > packets + 20);
            assert_eq!(site.log(), log);
        });
        probe.conclude(&table);
        probe.check(&site.fill(
            "banner www.DOMAIN 25 => 220 hello
            tcp IP 8 => ECONNREFUSED
            lookup other.DOMAIN => NXDOMAIN",
        ));

        // Its failure may be the fleet's doing, so it must not count against the code.
        task.send("\n");
        task.finish().expect(125).mentions("infra_error");
    });
}
