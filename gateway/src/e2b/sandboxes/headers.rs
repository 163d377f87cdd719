//! E2B's rules for adding headers to a sandbox's requests, as secrets. No error repeats a value.

use std::collections::BTreeMap;

use mayfly_proto::egress::Rules;
use mayfly_proto::limits::{MAX_SECRETS_PER_VM, require};
use mayfly_proto::types::Secret;
use serde::Deserialize;

use crate::e2b::error::Error;

/// These stay outside the secret, so that a server's echo of the bare token is blanked too.
const SCHEMES: [&str; 3] = ["Bearer ", "Basic ", "Token "];

/// By host.
pub type HeaderRules = BTreeMap<String, Vec<Rule>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    headers: Option<BTreeMap<String, String>>,
}

fn secret(host: &str, header: String, value: &str) -> Result<(Secret, String), Error> {
    if value.contains("${e2b.") {
        return Err(Error::unsupported("E2B's placeholders for secrets and identity tokens"));
    }
    let value = value.trim();
    let prefix = SCHEMES.into_iter().find(|scheme| value.starts_with(scheme)).unwrap_or_default();
    let (hosts, value) = (vec![host.into()], value[prefix.len()..].trim_start());
    // The scheduler names it.
    let secret =
        Secret { name: "new".into(), hosts, header, prefix: prefix.into(), ..Secret::default() };
    Ok((secret.resolved(value.as_bytes())?, value.into()))
}

/// With their values. A rule allows nothing, so one for a host that is not `allowed` comes to nothing.
pub fn secrets(rules: HeaderRules, allowed: &Rules) -> Result<Vec<(Secret, String)>, Error> {
    let too_many =
        || format!("`rules` may have {MAX_SECRETS_PER_VM} hosts, and set as many headers");
    require(rules.len() <= MAX_SECRETS_PER_VM, too_many)?;
    let (mut secrets, mut earlier) = (Vec::new(), Vec::<(String, Rules)>::new());
    for (host, rules) in rules {
        let own = Rules::of(std::slice::from_ref(&host));
        // E2B applies only the narrowest host's rules, where a request here gets every match's.
        if let Some((other, _)) = earlier.iter().find(|(_, other)| other.overlaps(&own)) {
            return Err(Error::unsupported(format!("`rules` for both {other} and {host}")));
        }
        let headers = rules.into_iter().filter_map(|rule| rule.transform?.headers).flatten();
        let last = headers.map(|(name, value)| (name.to_ascii_lowercase(), value));
        for (header, value) in BTreeMap::from_iter(last) {
            let secret = secret(&host, header, &value)?;
            secrets.extend(allowed.overlaps(&own).then_some(secret));
            require(secrets.len() <= MAX_SECRETS_PER_VM, too_many)?;
        }
        earlier.push((host, own));
    }
    Ok(secrets)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn translate(rules: &[(&str, Value)]) -> Result<Vec<(Secret, String)>, Error> {
        let rule = |(host, headers): &(&str, Value)| {
            let rules = serde_json::from_value(json!([{"transform": {"headers": headers}}]));
            (host.to_string(), rules.unwrap())
        };
        secrets(rules.iter().map(rule).collect(), &Rules::of(&["*.a.test".into()]))
    }

    #[test]
    fn each_header_for_an_allowed_host_is_a_secret() {
        let headers = json!({"Authorization": "Bearer hidden", "X-Key": " other "});
        let secrets = translate(&[("API.a.test", headers.clone()), ("b.test", headers)]).unwrap();
        let show = |(one, value): &(Secret, String)| {
            format!("{} {}: {}[{value}]", one.hosts.concat(), one.header, one.prefix)
        };
        assert_eq!(
            Vec::from_iter(secrets.iter().map(show)),
            ["api.a.test authorization: Bearer [hidden]", "api.a.test x-key: [other]"]
        );
    }

    #[test]
    fn refusals_name_the_cause_and_not_the_value() {
        for (rules, cause) in [
            (vec![("x.a.test", json!({"k": "hidden\nline"}))], "one line"),
            (vec![("x.a.test", json!({"Host": "hidden"}))], "\"host\""),
            (vec![("203.0.113.1", json!({"k": "hidden"}))], "each a name"),
            (vec![("x.a.test", json!({"k": "${e2b.secrets.hidden}"}))], "placeholders"),
            (vec![("*.a.test", json!({"k": "hidden"})), ("x.a.test", json!({}))], "both *.a.test"),
        ] {
            let message = translate(&rules).unwrap_err().message;
            assert!(message.contains(cause) && !message.contains("hidden"), "{message}");
        }
    }
}
