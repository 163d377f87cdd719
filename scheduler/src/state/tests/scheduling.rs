//! Placement, retries, quotas and expiry.

use super::*;

#[test]
fn a_warm_vm_is_best_and_then_a_cached_snapshot() {
    let mut fleet = Fleet::new(&[8, 2, 2]);
    fleet.pools.insert(2, vec![Pool { spec: Some(spec(2)), ready: 0 }]);
    fleet.pools.insert(3, vec![Pool { spec: Some(spec(2)), ready: 1 }]);
    ["x", "y", "z"].iter().for_each(|id| fleet.submit(id, task("a", 2)));
    assert_eq!(fleet.place(), "x@3 y@2 z@1");
}

#[test]
fn cold_starts_spread_over_the_workers() {
    let mut fleet = Fleet::new(&[8, 8]);
    ["x", "y"].iter().for_each(|id| fleet.submit(id, task("a", 1)));
    assert_eq!(fleet.place(), "x@1 y@2");
}

#[test]
fn a_long_queue_delays_another_tenant_only_until_the_next_free_slot() {
    let mut fleet = Fleet::new(&[1]);
    (0..100).for_each(|number| fleet.submit(&format!("a{number}"), task("a", 1)));
    assert_eq!(fleet.place(), "a0@1");
    fleet.submit("b0", task("b", 1));
    fleet.finish(1, "a0");
    assert_eq!(fleet.place(), "b0@1");
}

#[test]
fn tenants_share_by_weight_and_stop_at_their_quota() {
    let shares = |quota| {
        let mut fleet = Fleet::new(&[40]);
        fleet.set_tenant("b", 3, quota);
        for (tenant, number) in (0..100).flat_map(|number| [("a", number), ("b", number)]) {
            fleet.submit(&format!("{tenant}{number}"), task(tenant, 1));
        }
        let placed = fleet.place();
        ['a', 'b'].map(|tenant| placed.matches(tenant).count())
    };
    assert_eq!(shares(Quota::default()), [10, 30]);
    assert_eq!(shares(Quota { cpus: 5, ..Quota::default() }), [35, 5]);
}

#[test]
fn priority_goes_before_age() {
    let mut fleet = Fleet::new(&[1]);
    fleet.submit("old", task("a", 1));
    fleet.submit("urgent", Single { priority: 1, ..task("a", 1) });
    assert_eq!(fleet.place(), "urgent@1");
}

#[test]
fn small_tasks_do_not_starve_a_large_one_but_pass_one_that_waits_for_a_sandbox() {
    for (first, expected) in
        [(task("a", 1), ""), (Single { command: None, ..task("a", 1) }, "small@1")]
    {
        let mut fleet = Fleet::new(&[2]);
        fleet.submit("first", first);
        fleet.place();
        fleet.submit("large", task("a", 2));
        fleet.submit("small", task("a", 1));
        assert_eq!(fleet.place(), expected);
    }
}

#[test]
fn a_worker_can_not_report_on_another_workers_task() {
    let mut fleet = Fleet::new(&[1, 1]);
    fleet.submit("x", task("a", 1));
    assert_eq!(fleet.place(), "x@1");
    fleet.finish(2, "x");
    assert!(fleet.is_live("x"));
    fleet.finish(1, "x");
    assert!(!fleet.is_live("x"));
}

#[test]
fn only_the_fleets_faults_are_retried_and_only_twice() {
    let mut fleet = Fleet::new(&[1]);
    for (outcome, expected) in
        [(Outcome::Crashed, 1), (Outcome::Oom, 1), (Outcome::Timeout, 1), (Outcome::InfraError, 3)]
    {
        fleet.submit("x", task("a", 1));
        let mut tries = 0;
        while fleet.place() == "x@1" {
            tries += 1;
            fleet.report(1, "x", Exit::because(outcome, ""), Outputs::default());
        }
        assert_eq!((tries, fleet.is_live("x")), (expected, false));
    }
}

#[test]
fn usage_follows_the_fleets_uptime_and_not_the_clock() {
    let mut fleet = Fleet::new(&[2]);
    fleet.submit("x", task("a", 2));
    fleet.place();
    fleet.time = Time { unix_ms: 1 << 40, uptime_us: 1_500_000 };
    fleet.finish(1, "x");
    let usage = fleet.state.tenant_view("a").usage.unwrap();
    assert_eq!((usage.ended, usage.cpu_ms, usage.memory_mib_ms), (1, 3000, 512 * 1500));
}

#[test]
fn a_blob_lasts_as_long_as_the_result_that_names_it_and_is_its_tenants_alone() {
    let mut fleet = Fleet::new(&[1]);
    for (upload, digest) in [(1, "named"), (2, "stray")] {
        let piece = StoreBlob {
            tenant: "a".into(),
            upload,
            data: "data".into(),
            digest: digest.into(),
            ..StoreBlob::default()
        };
        fleet.apply(Op::StoreBlob(piece)).unwrap();
    }
    let stdout = Some(Payload { data: Bytes::new(), blob: "named".into() });
    let foreign = Single {
        inputs: Some(Inputs { stdin: stdout.clone(), ..Inputs::default() }),
        ..task("b", 1)
    };
    let refusal = fleet.apply(Op::Submit(Submit {
        id: "y".into(),
        single: Some(foreign.into()),
        ..Submit::default()
    }));
    assert_eq!(refusal.unwrap_err().code(), Code::NotFound);

    fleet.submit("x", task("a", 1));
    fleet.place();
    fleet.report(1, "x", Exit::with_code(0), Outputs { stdout, ..Outputs::default() });
    fleet.sweep_at(9);
    assert_eq!(Vec::from_iter(fleet.state.records.blobs.keys()), ["a/named"]);
    fleet.sweep_at(11);
    assert!(fleet.state.records.blobs.is_empty());
    assert!(fleet.state.records.files.values().all(|file| file.length == 0));
    assert_eq!(fleet.state.index, Index::of(&fleet.state.records));
}

#[test]
fn an_eviction_moves_what_is_safe_to_repeat_and_cancels_the_rest() {
    let mut fleet = Fleet::new(&[2]);
    fleet.submit("collected", task("a", 1));
    fleet.submit("streamed", Single { inputs: None, ..task("a", 1) });
    fleet.place();
    fleet.administer(Kind::Evict("w1".into())).unwrap();
    assert_eq!(fleet.place(), "collected@1");
    assert!(fleet.state.records.singles["streamed"].latest.as_ref().unwrap().stop.is_some());
}

#[test]
fn a_reservation_does_not_hold_up_a_tenant_that_has_less() {
    let mut fleet = Fleet::new(&[8]);
    fleet.submit("sleeper", task("a", 1));
    fleet.place();
    fleet.submit("large", task("a", 8));
    fleet.submit("small", task("b", 1));
    assert_eq!(fleet.place(), "small@1");
}

#[test]
fn a_tenant_past_its_storage_starts_nothing_and_is_told_why_in_the_end() {
    let mut fleet = Fleet::new(&[1]);
    fleet.set_tenant("b", 1, Quota { storage_mib: 1, ..Quota::default() });
    fleet.submit("waiting", task("b", 1));
    // Each of these costs memory, however small it is.
    for upload in 1..=17 {
        let piece = StoreBlob {
            tenant: "b".into(),
            upload,
            digest: upload.to_string(),
            is_output: true,
            ..StoreBlob::default()
        };
        fleet.apply(Op::StoreBlob(piece)).unwrap();
    }
    assert_eq!(fleet.place(), "");
    assert!(fleet.state.give_up_on_stuck(HOUR_US).is_empty());
    fleet.time.uptime_us = 2 * HOUR_US;
    fleet.place();
    let [Op::Stop(stop)] = &fleet.state.give_up_on_stuck(HOUR_US)[..] else {
        panic!("nothing is given up")
    };
    assert_eq!(
        (&*stop.id, &*stop.reason),
        ("waiting", "the tenant has used its quota of 1 MiB of storage")
    );
}

#[test]
fn a_removed_nodes_token_admits_nobody() {
    let mut fleet = Fleet::new(&[1]);
    fleet.administer(Kind::RemoveNode("w1".into())).unwrap();
    let refusal =
        fleet.apply(Op::Join(JoinRequest { name: "w2".into(), ..JoinRequest::default() }));
    assert_eq!(refusal.unwrap_err().code(), Code::PermissionDenied);
}

#[test]
fn an_id_that_has_just_ended_is_not_admitted_again_wherever_the_ring_stands() {
    let mut fleet = Fleet::new(&[]);
    for count in 1..=20_000_u64 {
        let id = format!("s{count}");
        fleet.submit(&id, task("a", 1));
        fleet.apply(Op::Stop(Stop { id, reason: String::new() })).unwrap();
        if count % 4096 <= 1 && count > 3 {
            let mut again = |back: u64, checked_through| {
                let submit = Submit {
                    id: format!("s{}", count - back),
                    single: Some(task("a", 1).into()),
                    checked_through,
                    ..Submit::default()
                };
                fleet.apply(Op::Submit(submit)).unwrap_err().code()
            };
            assert_eq!(
                [again(0, count - 1), again(2, count - 3), again(count - 1, 0)],
                [Code::Aborted; 3]
            );
        }
    }
}
