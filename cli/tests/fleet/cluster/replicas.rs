//! Three schedulers, as their clients see them.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::harness::{Cluster, User, by_id, eventually, scripts};

#[test]
fn what_one_replica_acknowledges_the_next_one_reads() {
    let cluster = Cluster::start(3, "");
    for (count, [writer, reader]) in (2..).zip([["s1", "s2"], ["s2", "s3"], ["s3", "s1"]]) {
        cluster.through(&[writer]).mayfly(&format!("tenant create by-{writer}")).ok();
        assert_eq!(cluster.through(&[reader]).list("tenant list").len(), count);
    }
}

#[test]
fn a_leaders_death_shows_no_error() {
    let mut cluster = Cluster::start(3, "");
    cluster.add_worker("w1", 3, "");
    let mut single = cluster.mayfly("run").script("echo a; read; echo b").with_stdin().spawn();
    single.wait_for("a\n");
    let mut batch = cluster.mayfly("batch run -").given(scripts(8, "seq 9999")).spawn();
    batch.wait_for("\n");
    let leader = cluster.leader();
    cluster.node(&leader).stop(Signal::KILL);

    cluster.mayfly("tenant create meanwhile").ok();
    single.send("\n");
    let single = single.finish().expect(0);
    assert_eq!((&*single.text(), &*single.stderr), ("a\nb\n", ""));
    let results = by_id(&batch.finish().expect(0).text());
    assert!(
        results.len() == 8
            && results.values().all(|one| one["attempts"] == 1 && one["exit_code"] == 0)
    );
    cluster.bring_up(&leader);
    assert_eq!(cluster.through(&[&leader]).list("batch status")[0]["done"], 8);
}

#[test]
fn a_frozen_replica_is_left_promptly_unless_it_is_the_only_one() {
    let mut cluster = Cluster::start(3, "");
    let frozen = cluster.leader();
    cluster.node(&frozen).signal(Signal::STOP);
    let mut patient = cluster.through(&[&frozen]).mayfly("tenant create patient").spawn();
    let began = Instant::now();
    cluster.through(&[&frozen, "s2", "s3"]).mayfly("tenant create prompt").ok();
    assert!(began.elapsed() < Duration::from_secs(4), "{:?}", began.elapsed());
    cluster.node(&frozen).signal(Signal::CONT);
    patient.finish().expect(0);
}

#[test]
fn a_leader_that_is_stopped_hands_over_before_it_exits() {
    // The other of two could never win an election once the leader had gone.
    let mut cluster = Cluster::start(2, "");
    let (leader, heir) = (cluster.leader(), cluster.in_state("follower").remove(0));
    let terms_led =
        |cluster: &mut Cluster| cluster.node(&heir).log().matches("leading in term").count();
    let before = terms_led(&mut cluster);
    cluster.node(&leader).stop(Signal::TERM);
    eventually("the other leads", || terms_led(&mut cluster) > before);
}

#[test]
fn a_create_whose_reply_is_lost_makes_one_vm() {
    let cluster = Cluster::with_slots(2);
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let user =
        User { urls: format!("http://{}", proxy.local_addr().unwrap()), key: cluster.key.clone() };
    let pipe = |from: &TcpStream, to: &TcpStream| {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        thread::spawn(move || io::copy(&mut from, &mut to));
    };
    let connect = || {
        let ends = (
            proxy.accept().unwrap().0,
            TcpStream::connect(&cluster.urls["http://".len()..]).unwrap(),
        );
        pipe(&ends.0, &ends.1);
        ends
    };
    let mut create = user.mayfly("sandbox create").spawn();
    let (deaf, _unheard) = connect();
    eventually("the VM runs", || {
        cluster.list("sandbox list").iter().any(|one| one["state"] == "running")
    });
    deaf.shutdown(Shutdown::Both).unwrap();
    let (near, far) = connect();
    pipe(&far, &near);

    let (id, sandboxes) = (create.finish().expect(0).text(), cluster.list("sandbox list"));
    assert_eq!((sandboxes.len(), &sandboxes[0]["id"]), (1, &id.trim().into()));
}
