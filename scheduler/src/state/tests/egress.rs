//! Ceilings, secrets, changes of policy, and what egress does to retries.

use mayfly_proto::public::SecretRequest;
use mayfly_proto::types::{Reaction, Reactions, Secret};

use super::*;
use crate::format::{SealedSecret, SetEgress, SetSecret};

fn with_secret(allow: &[&str], name: &str) -> Spec {
    let mut spec = reaching(allow);
    spec.egress.as_mut().unwrap().secrets.push(name.into());
    spec
}

impl Fleet {
    pub fn set_secret(&mut self, name: &str) -> Reply {
        let secret =
            Some(Secret { name: name.into(), hosts: texts(&["api.test"]), ..Secret::default() });
        let sealed = Some(SealedSecret { secret, ..SealedSecret::default() });
        self.apply(Op::SetSecret(SetSecret { tenant: "a".into(), sealed }))
    }

    fn set_egress(&mut self, id: &str, allow: &[&str]) -> Reply {
        self.apply(Op::SetEgress(SetEgress { id: id.into(), egress: reaching(allow).egress }))
    }

    fn react(&mut self, reactions: Reactions) {
        let tenant =
            SetTenant { name: "a".into(), reactions: Some(reactions), ..SetTenant::default() };
        self.administer(Kind::SetTenant(tenant)).unwrap();
    }

    /// The singles whose policies the last entry sent again.
    pub fn policed(&self) -> Vec<&str> {
        let ids = self.orders.iter().filter_map(|(_, order)| match order {
            Order::Police(JobId::Single(id)) => Some(id.as_str()),
            _ => None,
        });
        ids.collect()
    }

    pub fn policy(&self, id: &str) -> Option<mayfly_proto::fleet::Policy> {
        self.state.records.policy(&self.state.records.job(&JobId::Single(id.into())).unwrap())
    }

    fn outcomes(&self) -> Vec<(&str, u32)> {
        let outcomes = &self.state.batch("a", "batch").unwrap().outcomes;
        outcomes.iter().map(|(name, &count)| (name.as_str(), count)).collect()
    }
}

#[test]
fn each_refusal_names_its_cause() {
    let mut fleet = Fleet::new(&[1]);
    let refuses = |fleet: &Fleet, spec, unix_ms, cause: &str| {
        let refusal = fleet.state.check_runnable("a", &spec, Host::Any, unix_ms).unwrap_err();
        assert!(refusal.message().contains(cause), "{refusal}");
    };
    refuses(&fleet, reaching(&["api.test"]), 0, "no `egress` grant");
    fleet.grant_egress(&[]);
    refuses(&fleet, reaching(&["api.test"]), 0, "api.test is beyond");
    fleet.grant_egress(&["*.test:443"]);
    refuses(&fleet, reaching(&["api.test:443", "api.test:80"]), 0, "api.test:80 is beyond");
    refuses(&fleet, reaching(&["api.test:443"]), 1000, "expired");
    refuses(&fleet, with_secret(&["api.test:443"], "token"), 0, "no secret token");
    fleet.set_secret("token").unwrap();
    refuses(&fleet, with_secret(&["other.test:443"], "token"), 0, "is for api.test");
    fleet
        .state
        .check_runnable("a", &with_secret(&["api.test:443"], "token"), Host::Any, 0)
        .unwrap();
    fleet.state.worker_mut("w1").unwrap().1.info.as_mut().unwrap().has_egress = false;
    refuses(&fleet, reaching(&["api.test:443"]), 0, "upgrade them");
}

#[test]
fn a_change_reaches_exactly_the_vms_that_it_bears_on() {
    let mut fleet = Fleet::new(&[8]);
    fleet.grant_egress(&["*.test"]);
    fleet.set_secret("token").unwrap();
    fleet.submit("offline", sandbox(spec(1)));
    fleet.submit("online", sandbox(reaching(&["api.test"])));
    fleet.submit("trusted", sandbox(with_secret(&["api.test"], "token")));
    fleet.submit("foreign", task("b", 1));
    fleet.place();
    assert_eq!(fleet.policy("offline"), None);

    fleet.grant_egress(&["other.test"]);
    assert_eq!(fleet.policed(), ["online", "trusted"]);
    assert_eq!(fleet.policy("online").unwrap().ceiling, ["other.test"]);

    fleet.set_secret("token").unwrap();
    assert_eq!(fleet.policed(), ["trusted"]);
    fleet
        .apply(Op::DeleteSecret(SecretRequest { tenant: "a".into(), name: "token".into() }))
        .unwrap();
    assert_eq!(fleet.policed(), ["trusted"]);
    assert_eq!(fleet.policy("trusted").unwrap().secrets, []);
    fleet.set_secret("token").unwrap();
    assert_eq!(fleet.policy("trusted").unwrap().secrets[0].version, 3);

    let kill = Some(Reaction::Kill.into());
    fleet.react(Reactions { high: kill, ..Reactions::default() });
    fleet.react(Reactions { low: kill, ..Reactions::default() });
    assert_eq!(fleet.policed(), ["offline", "online", "trusted"]);
    let merged = Reactions { low: kill, medium: None, high: kill };
    assert_eq!(fleet.policy("offline").unwrap().reactions, Some(merged));
}

#[test]
fn only_a_sandbox_changes_its_egress_and_it_may_still_be_waiting() {
    let mut fleet = Fleet::new(&[2]);
    fleet.grant_egress(&["*.test"]);
    fleet.submit("box", sandbox(spec(1)));
    fleet.submit("task", task("a", 1));
    assert_eq!(fleet.set_egress("box", &["one.test"]).unwrap(), "1");
    assert_eq!(fleet.state.index, Index::of(&fleet.state.records));
    assert_eq!(fleet.place(), "box@1 task@1");
    assert_eq!(fleet.set_egress("box", &[]).unwrap(), "2");
    assert_eq!(fleet.policed(), ["box"]);
    let policy = fleet.policy("box").unwrap();
    assert_eq!((policy.version, policy.egress), (2, None));
    assert_eq!(fleet.set_egress("task", &[]).unwrap_err().code(), Code::FailedPrecondition);
    fleet.state.worker_mut("w1").unwrap().1.info.as_mut().unwrap().has_egress = false;
    assert_eq!(
        fleet.set_egress("box", &["one.test"]).unwrap_err().code(),
        Code::FailedPrecondition
    );
}

#[test]
fn a_task_with_egress_runs_again_only_if_nothing_ran_or_its_caller_said_so() {
    for inputs in [Some(Inputs::default()), None] {
        for (repeatable, nothing_ran) in [(false, false), (false, true), (true, false)] {
            let (mut fleet, mut spec) = (Fleet::new(&[1]), reaching(&["api.test"]));
            spec.egress.as_mut().unwrap().repeatable = repeatable;
            fleet.grant_egress(&["*.test"]);
            fleet.submit("x", Single { spec: Some(spec), inputs: inputs.clone(), ..task("a", 1) });
            fleet.place();
            fleet
                .hear(1, vec![Ended { attempt: attempt("x", 1), nothing_ran, ..Ended::default() }]);
            assert_eq!(fleet.is_live("x"), repeatable || nothing_ran);
        }
    }
}

#[test]
fn neither_a_drain_nor_a_loss_repeats_a_batchs_task_that_had_egress() {
    let mut fleet = Fleet::new(&[2]);
    fleet.grant_egress(&["*.test"]);
    fleet.add_batch(vec![spec(1), reaching(&["api.test"])], &[0, 1]);
    fleet.place();
    fleet.apply(Op::Lose("w1".into())).unwrap();
    assert_eq!(fleet.outcomes(), [("infra_error", 1)]);
    assert_eq!(Vec::from_iter(fleet.state.batch("a", "batch").unwrap().queue()), [0]);

    let mut fleet = Fleet::new(&[2]);
    fleet.grant_egress(&["*.test"]);
    fleet.add_batch(vec![spec(1), reaching(&["api.test"])], &[0, 1]);
    fleet.place();
    fleet.administer(Kind::Evict("w1".into())).unwrap();
    let batch = fleet.state.batch("a", "batch").unwrap();
    assert!(batch.running[&1].stop.is_some() && batch.retries.contains_key(&0));
}

#[test]
fn after_a_restore_no_waiting_task_with_egress_starts() {
    let mut fleet = Fleet::new(&[8]);
    fleet.grant_egress(&["*.test"]);
    fleet.submit("offline", task("a", 1));
    fleet.submit("online", Single { spec: Some(reaching(&["api.test"])), ..task("a", 1) });
    fleet.add_batch(vec![spec(1), reaching(&["api.test"])], &[1, 0, 1, 0]);
    let (_, effects) = fleet.state.refound(Member::default());
    fleet.carry_out(effects);
    fleet.place();
    assert!(fleet.is_live("offline") && !fleet.is_live("online"));
    assert_eq!(fleet.outcomes(), [("infra_error", 2)]);
    assert_eq!(Vec::from_iter(fleet.state.batch("a", "batch").unwrap().running.keys()), [&1, &3]);
    assert_eq!(fleet.state.index, Index::of(&fleet.state.records));
    assert!(fleet.audit().iter().any(|record| record.action == "restore"));
}

#[test]
fn secrets_agents_and_their_rules_are_bounded() {
    let mut fleet = Fleet::new(&[]);
    (0..1024).for_each(|number| drop(fleet.set_secret(&format!("s{number}")).unwrap()));
    assert_eq!(fleet.set_secret("more").unwrap_err().code(), Code::ResourceExhausted);
    fleet.set_secret("s0").unwrap();

    for number in 0..1100 {
        fleet.time.unix_ms = number;
        fleet.submit(&format!("x{number}"), sandbox(Spec { agent: number.to_string(), ..spec(1) }));
    }
    (0..257).for_each(|number| drop(fleet.set_egress("x1099", &[&format!("n{number}.test")])));
    let mut agents = fleet.state.tenant_view("a").agents;
    agents.sort_by_key(|agent| agent.last_unix_ms);
    assert_eq!((agents.len(), &*agents[0].label), (1024, "76"));
    assert_eq!((agents[1023].allow.len(), agents[1023].more_rules), (256, true));
}
