//! A sandbox's settings: their limits, and what they come to.

use std::collections::BTreeMap;

use hyper::http::uri::Authority;
use mayfly_proto::limits::{Invalid, require};
use mayfly_proto::public::Settings;
use mayfly_proto::public::settings::Exposure;
use mayfly_proto::types::Command;
use mayfly_scheduler::format::Single;

/// Every replica holds it in memory for as long as the sandbox lives.
const MAX_ENV_BYTES: usize = 128 << 10;
const MAX_MASK_BYTES: usize = 256;

pub fn masked_host(mask: &str, port: u16) -> String {
    mask.replace("${PORT}", &port.to_string())
}

/// What goes under each command's own. Programs tell by the first three that they are in E2B.
pub fn variables(id: &str, single: &Single) -> BTreeMap<String, String> {
    let marks = [
        ("E2B_SANDBOX", "true"),
        ("E2B_SANDBOX_ID", id),
        ("E2B_TEMPLATE_ID", &single.spec().template),
    ];
    let marks = marks.into_iter().filter(|_| single.is_for_e2b());
    let own = single.settings.iter().flat_map(|settings| settings.env.clone());
    marks.map(|(name, value)| (name.into(), value.into())).chain(own).collect()
}

/// `None` if they are all defaults. No error repeats a variable's value.
pub fn resolved(settings: Settings) -> Result<Option<Settings>, Invalid> {
    let bytes: usize = settings.env.iter().map(|(name, value)| name.len() + value.len() + 2).sum();
    require(bytes <= MAX_ENV_BYTES, || {
        format!("a sandbox's variables take {bytes} bytes, and the limit is {MAX_ENV_BYTES}")
    })?;
    Command { argv: vec!["any".into()], env: settings.env.clone(), ..Command::default() }
        .resolved()?;
    require(Exposure::try_from(settings.exposure).is_ok(), || "there is no such exposure".into())?;
    let mask = &settings.host_mask;
    let is_host = || !mask.contains('@') && masked_host(mask, 1).parse::<Authority>().is_ok();
    require(mask.is_empty() || mask.len() <= MAX_MASK_BYTES && is_host(), || {
        format!("the host mask {mask:.300?} is not HOST[:PORT], in at most {MAX_MASK_BYTES} bytes")
    })?;
    Ok((settings != Settings::default()).then_some(settings))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_bounded_and_never_repeated() {
        let with = |name: &str, value: String| {
            resolved(Settings { env: [(name.into(), value)].into(), ..Settings::default() })
        };
        assert!(with("A", "x".repeat(MAX_ENV_BYTES - 3)).unwrap().is_some());
        assert!(with("A", "x".repeat(MAX_ENV_BYTES)).unwrap_err().0.contains("the limit is"));
        for (name, value) in [("A=B", "hidden"), ("", "hidden"), ("A", "hidden\0")] {
            assert!(!with(name, value.into()).unwrap_err().0.contains("hidden"));
        }
    }

    #[test]
    fn a_mask_is_only_a_host() {
        let with = |mask: &str| resolved(Settings { host_mask: mask.into(), ..Default::default() });
        assert_eq!(with("").unwrap(), None);
        assert!(with("${PORT}-app.test:${PORT}").is_ok());
        for mask in ["a\r\nb: c", "a/b", "user@a", "a b", "${HOST}", "é"] {
            assert!(with(mask).is_err(), "{mask}");
        }
    }
}
