//! Limits on bandwidth, bytes, connections and lookups.

use crate::harness::{Lab, eventually, listed};

#[test]
fn bandwidth_connections_and_lookups_are_limited() {
    Lab::shared(|lab, site| {
        let options = "--allow IP,*.DOMAIN --bandwidth 128K --max-connections 3 --max-lookups 2";
        let result = lab.root(&site.fill(options)).check(&site.fill(
            "slower 1 download IP 200000 => 200
            slower 1 upload IP 12 0 => sent
            tcp IP 7 => echoed
            tcp IP 7 => ECONNREFUSED
            lookup a.DOMAIN => IP
            lookup b.DOMAIN => IP
            lookup c.DOMAIN => NXDOMAIN",
        ));
        assert_eq!((site.events("connection").len(), site.events("lookup").len()), (3, 2));
        assert_eq!(
            listed(&result, "denied", "target"),
            ["IP:7", "c.DOMAIN"].map(|target| site.fill(target))
        );
        assert_eq!(
            listed(&result, "denied", "reason"),
            ["the VM has used its 2 lookups", "the VM has used its 3 connections"]
        );
    });
}

#[test]
fn bytes_are_limited_in_both_directions_together() {
    Lab::shared(|lab, site| {
        let result = lab.root(&site.fill("--allow IP --max-egress 256K")).check(&site.fill(
            "download IP 150000 => 200
            upload IP 1000 0.001 => cut
            fails download IP 10 => failed",
        ));
        eventually("the upload has ended", || {
            site.events("end").iter().any(|end| end["port"] == 9)
        });
        assert!((1..=(256 << 10) - 150_000).contains(&site.bytes()), "{} bytes left", site.bytes());
        assert_eq!(site.events("request").len(), 1);
        assert_eq!(
            listed(&result, "denied", "reason"),
            ["the VM has used its 262144 bytes of egress"]
        );
    });
}
