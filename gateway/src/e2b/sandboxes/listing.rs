//! Listing sandboxes, and the pages that every listing comes in.

use axum::extract::Query;
use axum::http::Uri;
use mayfly_proto::limits::{Invalid, require};
use mayfly_scheduler::format::Single;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::Call;
use super::views::{Listed, state_of};
use crate::e2b::error::{Error, Json};
use crate::e2b::templates;

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

type Pairs = Vec<(String, String)>;
/// With the header that leads to the next, if there is one.
pub type Page<V> = (Option<[(&'static str, String); 1]>, Json<Vec<V>>);

pub fn query<T: for<'a> Deserialize<'a>>(uri: &Uri) -> Result<T, Invalid> {
    let parsed = Query::try_from_uri(uri).map(|Query(query)| query);
    parsed.map_err(|flaw| Invalid(format!("{:.500}", flaw.body_text())))
}

/// When something was made, and its id. A token holds that of a page's last item, so that items
/// which come and go between two pages shift no other.
type Place<'a> = (u64, &'a str);

pub struct Paging {
    limit: usize,
    after: Option<(u64, String)>,
    is_ascending: bool,
}

impl Paging {
    /// Returns the parameters that are not its own.
    pub fn take(uri: &Uri) -> Result<(Self, Pairs), Invalid> {
        let mut paging = Self { limit: DEFAULT_PAGE, after: None, is_ascending: false };
        let mut rest = Vec::new();
        for (name, value) in query::<Pairs>(uri)? {
            match name.as_str() {
                "limit" => {
                    paging.limit = value.parse().unwrap_or(0);
                    require((1..=MAX_PAGE).contains(&paging.limit), || {
                        format!("`limit` is from 1 to {MAX_PAGE}")
                    })?;
                }
                "nextToken" => {
                    let parts = value.split_once('-');
                    paging.after = parts.and_then(|(ms, id)| Some((ms.parse().ok()?, id.into())));
                    require(paging.after.is_some(), || "no listing gave that `nextToken`".into())?;
                }
                "order" => {
                    require(value == "asc" || value == "desc", || "`order` is asc or desc".into())?;
                    paging.is_ascending = value == "asc";
                }
                _ => rest.push((name, value)),
            }
        }
        Ok((paging, rest))
    }

    /// Also returns the token of the next page, if there is one.
    fn cut<'a, T>(
        &self,
        items: impl Iterator<Item = (Place<'a>, T)>,
    ) -> (Vec<(Place<'a>, T)>, Option<String>) {
        let order = |one: &Place, other: &Place| match self.is_ascending {
            true => one.cmp(other),
            false => other.cmp(one),
        };
        let after = self.after.as_ref().map(|(unix_ms, id)| (*unix_ms, id.as_str()));
        let is_ahead = |place: &Place| after.is_none_or(|after| order(&after, place).is_lt());
        let mut page = Vec::from_iter(items.filter(|(place, _)| is_ahead(place)));
        let has_more = page.len() > self.limit;
        if has_more {
            page.select_nth_unstable_by(self.limit, |one, other| order(&one.0, &other.0));
            page.truncate(self.limit);
        }
        page.sort_unstable_by(|one, other| order(&one.0, &other.0));
        let next = page.last().filter(|_| has_more).map(|((ms, id), _)| format!("{ms}-{id}"));
        (page, next)
    }

    pub fn answer<'a, T, V>(
        &self,
        items: impl Iterator<Item = (Place<'a>, T)>,
        view: impl Fn(&str, T) -> V,
    ) -> Page<V> {
        let (page, next) = self.cut(items);
        let views = Vec::from_iter(page.into_iter().map(|((_, id), item)| view(id, item)));
        (next.map(|token| [("x-next-token", token)]), Json(views))
    }
}

pub fn no_such_filter(name: &str) -> Error {
    Error::unsupported(format_args!("the parameter {name:.64?} here"))
}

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
    Ok(list(&call, &Paging { limit: usize::MAX, after: None, is_ascending: false }, &filter))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(query: &str, items: &[Place<'static>]) -> (String, Option<String>) {
        let (paging, _) = Paging::take(&format!("/?{query}").parse().unwrap()).unwrap();
        let (page, next) = paging.cut(items.iter().map(|&place| (place, ())));
        (page.iter().map(|((_, id), ())| *id).collect(), next)
    }

    #[test]
    fn pages_miss_nothing_when_times_tie_or_items_go() {
        let items = [(2, "c"), (1, "a"), (3, "d"), (2, "b")];
        assert_eq!(page("limit=2", &items), ("dc".into(), Some("2-c".into())));
        assert_eq!(page("limit=2&nextToken=2-c", &items[1..]), ("ba".into(), None));
        assert_eq!(page("order=asc&nextToken=2-b", &items), ("cd".into(), None));
        for query in ["/?limit=0", "/?limit=1001", "/?nextToken=x", "/?order=up"] {
            assert!(Paging::take(&query.parse().unwrap()).is_err(), "{query}");
        }
    }

    #[test]
    fn metadata_is_decoded_twice() {
        let pairs = parse_metadata("a%2520b=1%252B1%253D%2526&c=d+e").unwrap();
        assert_eq!(pairs, [("a b".into(), "1+1=&".into()), ("c".into(), "d e".into())]);
        assert!(parse_metadata("a").is_err());
    }
}
