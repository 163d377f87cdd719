//! What has been asked for under each agent label, for the inventory.

use mayfly_proto::limits::MAX_RULES;
use mayfly_proto::public::Agent;
use mayfly_proto::types::{Profile, Spec};

use super::secrets::MAX_SECRETS;
use crate::format::Records;

const MAX_AGENTS: usize = 1024;

impl Records {
    pub(super) fn track_agent(&mut self, tenant: &str, key: &str, spec: &Spec) {
        if spec.agent.is_empty() {
            return;
        }
        let agents = &mut self.tenants.get_mut(tenant).expect("tenants are never removed").agents;
        let name = format!("{key}/{}", spec.agent);
        if agents.len() >= MAX_AGENTS && !agents.contains_key(&name) {
            let stalest = agents.iter().min_by_key(|(_, agent)| agent.last_unix_ms);
            stalest.map(|(name, _)| name.clone()).and_then(|name| agents.remove(&name));
        }
        let new = || Agent { label: spec.agent.clone(), key: key.into(), ..Agent::default() };
        let agent = agents.entry(name).or_insert_with(new);
        agent.last_unix_ms = self.time.unwrap_or_default().unix_ms;
        agent.root |= spec.profile() == Profile::Root;
        if let Some(egress) = &spec.egress {
            agent.more_rules |= !merge(&mut agent.allow, &egress.allow, MAX_RULES);
            merge(&mut agent.secrets, &egress.secrets, MAX_SECRETS);
        }
    }
}

/// Adds to a sorted list, and says whether all of it fitted.
fn merge(known: &mut Vec<String>, more: &[String], most: usize) -> bool {
    for text in more {
        match known.binary_search(text) {
            Ok(_) => {}
            Err(_) if known.len() >= most => return false,
            Err(place) => known.insert(place, text.clone()),
        }
    }
    true
}
