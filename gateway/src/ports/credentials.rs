//! Our credentials, which a guest must neither see nor set.

use hyper::header::{COOKIE, HeaderMap, HeaderName, HeaderValue, ORIGIN, REFERER, SET_COOKIE};

pub const HEADER: &str = "mayfly-token";
/// Of the query parameter, and of the cookie.
const NAME: &str = "mayfly_token";

#[derive(Default)]
pub struct Credentials {
    pub header: Option<String>,
    pub query: Option<String>,
    /// A script in another sandbox's page can add one for the whole domain, so all of them are tried.
    cookies: Vec<String>,
}

impl Credentials {
    /// Takes them out of a request's headers and its `target`, which is its path and query.
    pub fn take(headers: &mut HeaderMap, target: &mut String, origin: &str) -> Self {
        let header = headers.remove(HEADER).and_then(|token| token.to_str().ok().map(Into::into));
        if let Some(mut referer) = headers.get(REFERER).map(|url| text(url.as_bytes()))
            && take_parameter(&mut referer).is_some()
        {
            replace(headers, REFERER, [referer.into_bytes()]);
        }
        let pairs = headers.get_all(COOKIE).iter().flat_map(fields);
        let (ours, theirs): (Vec<_>, Vec<_>) = pairs.partition(|pair| is_named(pair, NAME));
        let value = |pair: &[u8]| Some(text(pair).split_once('=')?.1.to_owned());
        // All sandboxes are one site to a browser, so it adds the cookie to any other's requests.
        let is_from_afar = headers
            .get("sec-fetch-site")
            .is_some_and(|site| site == "same-site" || site == "cross-site");
        let is_embedded =
            is_from_afar && headers.get("sec-fetch-dest").is_none_or(|role| role != "document");
        let is_own = !is_embedded && headers.get(ORIGIN).is_none_or(|sender| sender == origin);
        let cookies = ours.into_iter().filter(|_| is_own).filter_map(value).collect();
        // HTTP/2 splits them over several lines, and HTTP/1.1 allows only one.
        let theirs = (!theirs.is_empty()).then(|| theirs.join(&b"; "[..]));
        replace(headers, COOKIE, theirs);
        Self { header, query: take_parameter(target), cookies }
    }

    pub fn all(&self) -> impl Iterator<Item = &String> {
        self.header.iter().chain(&self.query).chain(&self.cookies)
    }
}

/// For a token that has been checked.
pub fn cookie(token: &str, is_tls: bool) -> HeaderValue {
    let secure = if is_tls { "; Secure" } else { "" };
    let cookie = format!("{NAME}={token}; Path=/; HttpOnly; SameSite=Lax{secure}");
    cookie.try_into().expect("a token is plain text")
}

/// Keeps a guest's cookies to its own host, and away from ours.
pub fn confine_cookies(headers: &mut HeaderMap) {
    let confine = |cookie| {
        let mut fields = fields(cookie);
        let pair = fields.next()?;
        // A browser sends a cookie with no name as just its value, which could pass for ours.
        if is_named(pair.strip_prefix(b"=").unwrap_or(pair), NAME) {
            return None;
        }
        let attributes = fields.filter(|field| !is_named(&field.to_ascii_lowercase(), "domain"));
        Some(Vec::from_iter([pair].into_iter().chain(attributes)).join(&b"; "[..]))
    };
    let cookies = Vec::from_iter(headers.get_all(SET_COOKIE).iter().filter_map(confine));
    replace(headers, SET_COOKIE, cookies);
    // It clears the cookies of the whole domain.
    headers.remove("clear-site-data");
}

fn take_parameter(url: &mut String) -> Option<String> {
    let (path, query) = url.split_once('?')?;
    let (ours, theirs): (Vec<_>, Vec<_>) =
        query.split('&').partition(|pair| is_named(pair.as_bytes(), NAME));
    let token = ours.last()?.split_once('=').unwrap_or_default().1.to_owned();
    *url = if theirs.is_empty() { path.into() } else { format!("{path}?{}", theirs.join("&")) };
    Some(token)
}

fn fields(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    let fields = value.as_bytes().split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
    fields.filter(|field| !field.is_empty())
}

fn is_named(pair: &[u8], name: &str) -> bool {
    pair.split(|&byte| byte == b'=')
        .next()
        .is_some_and(|found| found.trim_ascii() == name.as_bytes())
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn replace(headers: &mut HeaderMap, name: HeaderName, values: impl IntoIterator<Item = Vec<u8>>) {
    headers.remove(&name);
    for value in values.into_iter().filter_map(|value| value.try_into().ok()) {
        headers.append(&name, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(lines: &[(&'static str, &'static str)]) -> HeaderMap {
        let line =
            |&(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value));
        lines.iter().map(line).collect()
    }

    #[test]
    fn ours_are_taken_out_and_the_rest_is_kept() {
        let mut sent = headers(&[
            ("mayfly-token", "a"),
            ("authorization", "Bearer app"),
            ("cookie", "x=1; mayfly_token=c"),
            ("cookie", "mayfly_token=d;mayfly_token2=y"),
            ("referer", "http://own/?mayfly_token=b"),
        ]);
        let mut target = "/p?q=1&mayfly_token=b&r".into();
        let taken = Credentials::take(&mut sent, &mut target, "http://own");
        assert_eq!(Vec::from_iter(taken.all()), ["a", "b", "c", "d"]);
        let kept = [
            ("authorization", "Bearer app"),
            ("cookie", "x=1; mayfly_token2=y"),
            ("referer", "http://own/"),
        ];
        assert_eq!((sent, &*target), (headers(&kept), "/p?q=1&r"));
    }

    #[test]
    fn the_cookie_counts_only_for_its_own_pages() {
        for (origin, count) in [("http://own", 1), ("http://other", 0), ("null", 0)] {
            let mut sent = headers(&[("cookie", "mayfly_token=c"), ("origin", origin)]);
            let taken = Credentials::take(&mut sent, &mut "/".into(), "http://own");
            assert_eq!((taken.all().count(), sent.get(COOKIE)), (count, None));
        }
    }

    #[test]
    fn a_guest_sets_cookies_only_for_itself() {
        let mut sent = headers(&[
            ("set-cookie", "domain=1; DOMAIN = parent;Path=/"),
            ("set-cookie", "mayfly_token =x"),
            ("set-cookie", "= mayfly_token=x"),
            ("clear-site-data", "\"cookies\""),
        ]);
        confine_cookies(&mut sent);
        assert_eq!(sent, headers(&[("set-cookie", "domain=1; Path=/")]));
    }
}
