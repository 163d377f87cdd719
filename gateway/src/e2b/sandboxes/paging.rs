//! The pages that sandboxes and snapshots are listed in.

use axum::http::Uri;
use mayfly_proto::limits::{Invalid, require};

use crate::e2b::error::Error;
use crate::e2b::wire::{self, Page, query};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

pub type Pairs = Vec<(String, String)>;

/// When something was made, and its id. A token holds that of a page's last item, so that items
/// which come and go between two pages shift no other.
type Place<'a> = (u64, &'a str);

pub struct Paging {
    limit: usize,
    after: Option<(u64, String)>,
    is_ascending: bool,
}

impl Paging {
    pub const WHOLE: Self = Self { limit: usize::MAX, after: None, is_ascending: false };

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
        wire::page(views, next)
    }
}

pub fn no_such_filter(name: &str) -> Error {
    Error::unsupported(format_args!("the parameter {name:.64?} here"))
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
}
