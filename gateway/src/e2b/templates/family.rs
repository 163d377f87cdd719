//! Finds the templates that stand for one E2B name.
//!
//! A build's id serves as a tag while the build has another, and in any case for its first day.
//! Harbor starts sandboxes that way, so that a rebuild can't change what a job is using.

use mayfly_proto::public::NamedTemplate;
use mayfly_scheduler::state::State;

use super::name::{BuildId, Name};
use crate::auth::Caller;
use crate::e2b::error::Error;

pub struct Tagged {
    pub name: Name,
    pub build: BuildId,
    pub stored: NamedTemplate,
}

impl From<NamedTemplate> for Tagged {
    fn from(stored: NamedTemplate) -> Self {
        let (name, build) = Name::of(&stored);
        Self { name, build, stored }
    }
}

fn members(state: &State, caller: &Caller, name: &Name, temporary: bool) -> Vec<Tagged> {
    let (stem, id) = (name.stem(), name.id());
    let near = state.records.tenants[&caller.tenant].templates.range(stem.clone()..);
    let near = near.take_while(|(stored, _)| stored.starts_with(&stem));
    let near = near.filter(|(_, alias)| alias.temporary == temporary);
    let tags = near.map(|(stored, alias)| Tagged::from(state.template_view(stored, alias)));
    tags.filter(|tagged| tagged.name.id() == id).collect()
}

pub fn tags(state: &State, caller: &Caller, name: &Name) -> Vec<Tagged> {
    members(state, caller, name, false)
}

/// Those that go by a build's id.
pub fn recent_builds(state: &State, caller: &Caller, name: &Name) -> Vec<Tagged> {
    members(state, caller, name, true)
}

/// The Mayfly template to use for `NAME[:TAG]` or `NAME:BUILD`. It may not exist.
pub fn resolve(state: &State, caller: &Caller, e2b_name: &str) -> Result<String, Error> {
    let name: Name = e2b_name.parse()?;
    let by_build = name.tag().parse().ok().and_then(|build: BuildId| {
        tags(state, caller, &name).into_iter().find(|tagged| tagged.build == build)
    });
    Ok(by_build.map_or_else(|| name.stored().to_string(), |tagged| tagged.stored.name))
}
