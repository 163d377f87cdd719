//! Listing sandboxes.

use axum::http::Uri;
use mayfly_proto::limits::{Invalid, require};
use mayfly_scheduler::format::Single;
use percent_encoding::percent_decode_str;

use super::Call;
use super::paging::{Paging, Pairs, no_such_filter};
use super::views::{Listed, state_of};
use crate::e2b::error::Error;
use crate::e2b::templates;
use crate::e2b::wire::{Page, query};

#[derive(Default)]
struct Filter {
    tags: Pairs,
    /// With none, any.
    states: Vec<String>,
    since_unix_ms: u64,
    template: Option<String>,
}

impl Filter {
    fn parse(parameters: Pairs) -> Result<Self, Error> {
        let mut filter = Self::default();
        for (name, value) in parameters {
            match name.as_str() {
                "metadata" => filter.tags.extend(parse_metadata(&value)?),
                "state" => filter.states.extend(value.split(',').map(Into::into)),
                "template" => filter.template = Some(templates::name_of(&value)?),
                "startedAfter" => {
                    let time = value.parse::<jiff::Timestamp>();
                    let time = time.map_err(|_| Invalid("`startedAfter` is not a time".into()))?;
                    filter.since_unix_ms = time.as_millisecond().try_into().unwrap_or(0);
                }
                _ => return Err(no_such_filter(&name)),
            }
        }
        require(filter.states.iter().all(|state| state == "running" || state == "paused"), || {
            "a `state` is running or paused".into()
        })?;
        Ok(filter)
    }

    fn admits(&self, single: &Single) -> bool {
        // Such a one may yet be refused, and its maker does not have its id.
        let is_new = single.is_waiting() && !single.is_resuming;
        single.command.is_none()
            && !is_new
            && (self.states.is_empty() || self.states.iter().any(|one| one == state_of(single)))
            && single.admitted.unwrap_or_default().unix_ms >= self.since_unix_ms
            && self.template.iter().all(|template| *template == single.spec().template)
            // A tag with an empty value is not kept.
            && self.tags.iter().all(|(name, value)| single.tags.get(name).map_or("", |v| v) == value)
    }
}

/// It is a query of its own, whose names and values the SDKs have encoded once more.
fn parse_metadata(text: &str) -> Result<Pairs, Invalid> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pair = |pair: &str| {
        let spaced = pair.replace('+', " ");
        let (name, value) = spaced.split_once('=')?;
        Some((decode(&decode(name)), decode(&decode(value))))
    };
    let pairs = text.split('&').filter(|pair| !pair.is_empty()).map(pair);
    pairs.collect::<Option<_>>().ok_or(Invalid("write `metadata` as NAME=VALUE&NAME=VALUE".into()))
}

fn list(Call { gateway, caller, .. }: &Call, paging: &Paging, filter: &Filter) -> Page<Listed> {
    let state = gateway.scheduler.state();
    let own = state.records.singles.iter().filter(|(_, single)| single.tenant == caller.tenant);
    let found = own.filter(|(_, single)| filter.admits(single));
    let placed = found.map(|(id, one)| ((one.admitted.unwrap_or_default().unix_ms, &**id), &**one));
    paging.answer(placed, Listed::new)
}

pub async fn sandboxes(call: Call, uri: Uri) -> Result<Page<Listed>, Error> {
    let (paging, parameters) = Paging::take(&uri)?;
    Ok(list(&call, &paging, &Filter::parse(parameters)?))
}

/// The first version of the call has no pages.
pub async fn running(call: Call, uri: Uri) -> Result<Page<Listed>, Error> {
    let filter = Filter { states: vec!["running".into()], ..Filter::parse(query(&uri)?)? };
    Ok(list(&call, &Paging::WHOLE, &filter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_decoded_twice() {
        let pairs = parse_metadata("a%2520b=1%252B1%253D%2526&c=d+e").unwrap();
        assert_eq!(pairs, [("a b".into(), "1+1=&".into()), ("c".into(), "d e".into())]);
        assert!(parse_metadata("a").is_err());
    }
}
