//! The page's own files, and the headers that keep it apart from sandboxes' pages.

use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{HeaderMap, Response, StatusCode};
use tonic::body::Body;

use crate::listener::plain;

macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("web/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files!(
    "index.html" "style.css" "icon.svg"
    "api.js" "dom.js" "main.js" "parts.js" "plot.js" "route.js" "shell.js" "units.js"
    "views/batch.js" "views/batches.js" "views/nodes.js" "views/output.js" "views/overview.js"
    "views/regions.js" "views/rollouts.js" "views/task.js" "views/tasks.js" "views/timeline.js"
    "views/tripwires.js"
);

/// With no Trusted Types policy, the browser refuses to parse any string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const GUARDS: [(&str, &str); 7] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    // A sandbox's page is on the same site, though not the same origin.
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

pub fn guard(headers: &mut HeaderMap) {
    for (name, value) in GUARDS {
        headers.insert(HeaderName::from_static(name), HeaderValue::from_static(value));
    }
}

pub fn serve(path: &str) -> Response<Body> {
    let wanted = path.strip_prefix('/').filter(|name| !name.is_empty()).unwrap_or("index.html");
    let Some(&(name, text)) = FILES.iter().find(|(name, _)| *name == wanted) else {
        return plain(StatusCode::NOT_FOUND, "the dashboard has no such file");
    };
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let mut response = Response::new(Body::new(axum::body::Body::from(text)));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
