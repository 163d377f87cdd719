//! Who gets a policy, a secret and its key, and what a backup holds of them.

use std::fs;

use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use mayfly_proto::fleet::SecretOf;
use mayfly_proto::public::SecretRequest;
use mayfly_proto::types::{Egress, Secret, Spec};
use serde_json::Value;

use super::*;
use crate::format::{Single, Submit};
use crate::state::Host;

const VALUE: &str = "correct-horse-battery";

fn naming(secrets: &[&str]) -> Spec {
    let secrets = secrets.iter().map(|&name| name.into()).collect();
    let egress = Some(Egress { allow: vec!["*.test".into()], secrets, ..Egress::default() });
    Spec { egress, agent: "model".into(), ..Spec::default() }.resolved().unwrap()
}

impl Node {
    fn attempt(&self) -> Attempt {
        let number = self.scheduler.state().records.attempt_floor + 1;
        Attempt { sandbox_id: "box".into(), number }
    }

    /// With no value, it is an identity.
    async fn set_secret(&self, name: &str, value: &str) {
        let (name, hosts) = (name.into(), vec!["api.test".into()]);
        let secret = Secret { name, hosts, identity: value.is_empty(), ..Secret::default() };
        self.scheduler
            .set_secret("", DEFAULT_TENANT.into(), &secret, value.as_bytes())
            .await
            .unwrap();
    }

    /// A worker that has been assigned [`Self::attempt`], and the orders that did so.
    async fn place(&self, spec: Spec) -> (Arc<Member>, Streaming<Orders>, Orders) {
        self.grant_egress("*.test").await;
        let worker = self.join_worker("worker").await;
        let mut orders = self.session(&worker, "one.test:1", Vec::new()).await.unwrap();
        assert_eq!(next(&mut orders).await.hosts, None);
        let single =
            Single { tenant: DEFAULT_TENANT.into(), spec: Some(spec), ..Single::default() };
        let submit =
            Submit { id: "box".into(), single: Some(Box::new(single)), ..Submit::default() };
        self.scheduler.submit("", submit).await.unwrap();
        let assigned = next(&mut orders).await;
        (worker, orders, assigned)
    }

    async fn open_secret(&self, worker: &Member, name: &str, host: &str) -> Result<String, Code> {
        let request =
            SecretOf { attempt: Some(self.attempt()), name: name.into(), host: host.into() };
        let opened = ControlClient::new(self.channel(worker)).open_secret(request).await;
        let value = opened.map_err(|status| status.code())?.into_inner().value;
        Ok(String::from_utf8(value.into()).unwrap())
    }

    fn keys(&self) -> String {
        fs::read_to_string(self.dir.path().join("secrets.key")).unwrap_or_default()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_with_egress_hears_of_every_host_and_of_what_changed_while_it_was_away() {
    let node = Node::start("first", None).await;
    let (worker, mut orders, assigned) = node.place(naming(&[])).await;
    assert_eq!(assigned.hosts.unwrap().hosts, ["127.0.0.1", "one.test"]);
    assert_eq!(assigned.assign[0].policy.as_ref().unwrap().ceiling, ["*.test"]);

    let _other = node.session(&*node.join_worker("other").await, "two.test:1", Vec::new()).await;
    assert_eq!(next(&mut orders).await.hosts.unwrap().hosts.len(), 3);

    drop(orders);
    node.grant_egress("api.test").await;
    let again =
        next(&mut node.session(&worker, "one.test:1", vec![node.attempt()]).await.unwrap()).await;
    assert_eq!(again.police[0].policy.as_ref().unwrap().ceiling, ["api.test"]);
    assert!(again.hosts.is_some() && again.assign.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn every_replica_opens_a_secret_but_only_for_the_attempt_and_the_host() {
    let first = Node::start("first", None).await;
    first.set_secret("token", VALUE).await;
    let second = Node::start("second", Some(first.token(Role::Scheduler).await)).await;
    eventually(|| second.keys() == first.keys()).await;
    second.set_secret("unnamed", VALUE).await;
    assert_eq!(second.keys().lines().count(), 1);

    let (worker, _orders, _) = first.place(naming(&["token"])).await;
    let other = first.join_worker("other").await;
    for node in [&first, &second] {
        assert_eq!(node.open_secret(&worker, "token", "api.test").await.as_deref(), Ok(VALUE));
        assert_eq!(node.open_secret(&worker, "token", "other.test").await, Err(Code::NotFound));
        assert_eq!(node.open_secret(&worker, "unnamed", "api.test").await, Err(Code::NotFound));
        assert_eq!(
            node.open_secret(&other, "token", "api.test").await,
            Err(Code::PermissionDenied)
        );
    }
    let deletion = SecretRequest { tenant: DEFAULT_TENANT.into(), name: "token".into() };
    first.scheduler.propose("", Op::DeleteSecret(deletion)).await.unwrap();
    assert_eq!(second.open_secret(&worker, "token", "api.test").await, Err(Code::NotFound));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_is_on_a_quorum_before_anything_is_sealed_with_it() {
    let first = Node::start("first", None).await;
    let second = Node::start("second", Some(first.token(Role::Scheduler).await)).await;
    let voters = || first.scheduler.ask(|replica| replica.raft.store().conf_state.voters.len());
    let promoted = async { while voters().await.unwrap() < 2 {} };
    timeout(PATIENCE, promoted).await.unwrap();

    // A folder in the way of its draft keeps the second from writing the file.
    let obstacle = second.dir.path().join("secrets.key.new");
    fs::create_dir(&obstacle).unwrap();
    let refused =
        first.scheduler.set_secret("", DEFAULT_TENANT.into(), &Secret::default(), b"").await;
    assert_eq!(code(refused), Code::Unavailable);
    fs::remove_dir(&obstacle).unwrap();
    first.set_secret("token", VALUE).await;
    assert_eq!((second.keys().len(), second.keys()), (65, first.keys()));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_identity_token_names_its_task_and_the_published_key_checks_it() {
    let node = Node::start("first", None).await;
    node.set_secret("whoami", "").await;
    let (worker, _orders, _) = node.place(naming(&["whoami"])).await;
    let token = node.open_secret(&worker, "whoami", "API.test").await.unwrap();
    let decode = |text: &str| BASE64_URL_SAFE_NO_PAD.decode(text).unwrap();
    let (signed, signature) = token.rsplit_once('.').unwrap();
    let [header, claims]: [Value; 2] = <[_; 2]>::from(signed.split_once('.').unwrap())
        .map(|part| serde_json::from_slice(&decode(part)).unwrap());

    let key = &serde_json::from_str::<Value>(&node.scheduler.token_keys()).unwrap()["keys"][0];
    assert_eq!((&header["kid"], &header["alg"]), (&key["kid"], &"EdDSA".into()));
    let public = UnparsedPublicKey::new(&ED25519, decode(key["x"].as_str().unwrap()));
    public.verify(signed.as_bytes(), &decode(signature)).unwrap();
    let named =
        ["iss", "sub", "tenant", "agent", "aud"].map(|claim| claims[claim].as_str().unwrap());
    assert_eq!(named, ["mayfly", "box", "default", "model", "api.test"]);
    assert_eq!(claims["exp"].as_u64().unwrap() - claims["iat"].as_u64().unwrap(), 300);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_opens_no_secret_until_the_key_is_copied_in() {
    let node = Node::start("first", None).await;
    node.set_secret("token", VALUE).await;
    node.set_secret("spare", VALUE).await;
    let backup = node.backup().await;
    let (hex, log) = (node.keys(), node.dir.path().join("raft/0000000000000001.raftlog"));
    let key = blake3::Hash::from_hex(hex.trim()).unwrap();
    for stored in [&backup, &fs::read(log).unwrap()] {
        let holds = |text: &[u8]| stored.windows(text.len()).any(|window| window == text);
        assert!(holds(b"api.test"));
        assert!(
            !holds(VALUE.as_bytes()) && !holds(hex.trim().as_bytes()) && !holds(key.as_bytes())
        );
    }

    let restored = Node::restore(&backup).await;
    let (worker, _orders, _) = restored.place(naming(&["spare", "token"])).await;
    let refusal =
        restored.scheduler.check_runnable(DEFAULT_TENANT, &naming(&["token"]), Host::Any).await;
    assert!(refusal.unwrap_err().message().contains("copy secrets.key"));
    restored.set_secret("token", "new").await;
    assert_eq!(restored.open_secret(&worker, "token", "api.test").await.as_deref(), Ok("new"));
    assert_eq!(restored.open_secret(&worker, "spare", "api.test").await, Err(Code::DataLoss));

    fs::write(restored.dir.path().join("secrets.key"), hex).unwrap();
    assert_eq!(restored.open_secret(&worker, "spare", "api.test").await.as_deref(), Ok(VALUE));
    assert_eq!(restored.keys().lines().count(), 2);
}
