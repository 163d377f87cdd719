//! Our credentials, which a guest must neither see nor set.

use hyper::Request;
use hyper::header::{COOKIE, HeaderMap, HeaderName, HeaderValue, ORIGIN, REFERER, SET_COOKIE};

use crate::e2b::auth::{KEY_HEADER, Token};
use crate::e2b::{ID_HEADER, PORT_HEADER, e2b_key};

const HEADER: &str = "mayfly-token";
/// Of the query parameter, and of the cookie.
const NAME: &str = "mayfly_token";

#[derive(Default)]
pub struct Credentials {
    pub header: Option<String>,
    pub query: Option<String>,
    /// A script in another sandbox's page can add one for the whole domain, so all of them are tried.
    cookies: Vec<String>,
    pub access: Option<String>,
    pub traffic: Option<String>,
}

impl Credentials {
    /// Whether a request seems to have any of Mayfly's own kind.
    pub fn are_in<B>(request: &Request<B>) -> bool {
        let mut pairs = request.headers().get_all(COOKIE).iter().flat_map(fields);
        request.headers().contains_key(HEADER)
            || request.uri().query().is_some_and(|query| query.contains(NAME))
            || pairs.any(|pair| is_named(pair, NAME))
    }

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
        let [access, traffic] = [Token::Access, Token::Traffic]
            .map(|token| take_marked(headers, token.header(), token.prefix()));
        take_marked(headers, KEY_HEADER, &e2b_key("mf_"));
        headers.remove(ID_HEADER);
        headers.remove(PORT_HEADER);
        Self { header, query: take_parameter(target), cookies, access, traffic }
    }

    pub fn all(&self) -> impl Iterator<Item = &String> {
        self.header.iter().chain(&self.query).chain(&self.cookies)
    }
}

/// Whether a request comes from one of E2B's clients.
pub fn are_e2b(headers: &HeaderMap) -> bool {
    headers.contains_key(ID_HEADER)
        || [Token::Access, Token::Traffic]
            .iter()
            .any(|token| headers.get(token.header()).is_some_and(is_marked(token.prefix())))
}

fn is_marked(prefix: &str) -> impl Fn(&HeaderValue) -> bool {
    move |value| value.as_bytes().starts_with(prefix.as_bytes())
}

/// A guest's server may have its own use for a header of this name, so only our values are taken.
fn take_marked(headers: &mut HeaderMap, name: &'static str, prefix: &str) -> Option<String> {
    let (ours, theirs): (Vec<_>, Vec<_>) =
        headers.get_all(name).iter().cloned().partition(is_marked(prefix));
    let token = text(ours.first()?.as_bytes());
    replace(headers, HeaderName::from_static(name), theirs.iter().map(|one| one.as_bytes().into()));
    Some(token)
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
    fn our_tokens_are_taken_out_of_e2bs_headers_and_a_guests_own_are_kept() {
        let mut sent = headers(&[
            ("e2b-sandbox-id", "s1"),
            ("e2b-traffic-access-token", "mft_t"),
            ("x-access-token", "app"),
            ("x-access-token", "mfa_a"),
            ("x-api-key", "e2b_6d665f31"),
        ]);
        let taken = Credentials::take(&mut sent, &mut "/".into(), "http://own");
        assert_eq!([taken.access.unwrap(), taken.traffic.unwrap()], ["mfa_a", "mft_t"]);
        assert_eq!(sent, headers(&[("x-access-token", "app")]));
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

    #[test]
    fn no_token_is_left_in_a_mangled_cookie_or_query() {
        let samples = ["x=1; mayfly_token=c;mayfly_token =d", "/p?q=1&mayfly_token=b&mayfly_token"];
        mayfly_fuzz::fuzz(2000, &samples, |input| {
            let cookie = HeaderValue::from_bytes(input).map(|value| (COOKIE, value));
            let (mut sent, mut target) = (HeaderMap::from_iter(cookie), text(input));
            Credentials::take(&mut sent, &mut target, "http://own");
            assert_eq!(Credentials::take(&mut sent, &mut target, "http://own").all().count(), 0);
        });
    }
}
