//! Bounds on what workers say, some of which is kept in the state or copied into every result.

use mayfly_proto::fleet::{Ended, Report, Testimony, Upgraded};
use mayfly_proto::id::SandboxId;
use mayfly_proto::limits::{
    Invalid, MAX_INLINE_BYTES, MAX_LISTED, MAX_MANIFEST_BYTES, MAX_NAME_BYTES, MAX_REASON_BYTES,
    require,
};
use mayfly_proto::types::{Part, Saved};
use prost::Message;

const MAX_DESCRIPTION_BYTES: usize = 256 << 10;
const MAX_RESULT_BYTES: usize = 6 * MAX_INLINE_BYTES;
/// Room for the longest host name, with a scheme and a port.
const MAX_TEXT_BYTES: usize = 320;
const MAX_SIGHTINGS: usize = 512;
const MAX_SIGHTING_BYTES: usize = 4 << 10;

pub fn bounded(mut report: Report) -> Result<Report, Invalid> {
    report.ended.iter_mut().for_each(clip);
    report.upgraded.truncate(MAX_LISTED);
    for Upgraded { failure, .. } in &mut report.upgraded {
        failure.truncate(failure.floor_char_boundary(MAX_REASON_BYTES));
    }
    let is_small = |message: usize| message <= MAX_DESCRIPTION_BYTES;
    let hello_fits = report.hello.iter().all(|hello| hello.incarnation.len() <= MAX_NAME_BYTES);
    let mut infos = report.hello.iter().flat_map(|hello| &hello.info).chain(&report.info);
    let info_fits = infos.all(|info| {
        info.kernel.len().max(info.host_kernel.len()) <= MAX_NAME_BYTES
            && info.version_of(Part::Firecracker).len() <= MAX_NAME_BYTES
            && info.address.len() <= MAX_TEXT_BYTES
            && is_small(info.encoded_len())
    });
    let pools_fit = report.pools.iter().all(|pools| is_small(pools.encoded_len()));
    let results_fit = report.ended.iter().all(|ended| {
        ended.encoded_len() - ended.paused.as_ref().map_or(0, Message::encoded_len)
            <= MAX_RESULT_BYTES
    });
    require(hello_fits && info_fits && pools_fit && results_fit, || {
        "the report is too large".into()
    })?;
    Ok(report)
}

/// A guest has a say in these, and a refusal would cost its worker the session.
fn clip(Ended { exit, evidence, paused, .. }: &mut Ended) {
    // The state refuses an empty one, and gives the limit.
    if let Some(saved) = paused.as_mut().filter(|saved| saved.encoded_len() > MAX_MANIFEST_BYTES) {
        *saved = Saved::default();
    }
    let shorten = |text: &mut String| text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
    if let Some(exit) = exit {
        exit.denied.truncate(MAX_LISTED);
        exit.alerts.truncate(MAX_LISTED);
        exit.denied.iter_mut().flat_map(|one| [&mut one.target, &mut one.reason]).for_each(shorten);
        exit.alerts.iter_mut().map(|alert| &mut alert.detail).for_each(shorten);
    }
    evidence.iter_mut().map(|evidence| &mut evidence.digest).for_each(shorten);
}

pub fn check_testimony(
    Testimony { attempt, start, end, sightings }: &Testimony,
) -> Result<(), Invalid> {
    attempt.as_ref().map_or("", |attempt| &attempt.sandbox_id).parse::<SandboxId>()?;
    // One that moved nothing on would be recorded again each time that it was repeated.
    require(start < end || start == end && sightings.is_empty(), || {
        "testimony must end after it starts".into()
    })?;
    let fits = sightings.len() <= MAX_SIGHTINGS
        && sightings.iter().all(|sighting| sighting.encoded_len() <= MAX_SIGHTING_BYTES);
    require(fits, || {
        format!(
            "testimony has at most {MAX_SIGHTINGS} sightings, of {MAX_SIGHTING_BYTES} bytes each"
        )
    })
}

#[cfg(test)]
mod tests {
    use mayfly_proto::types::{Alert, Denial, Exit, WorkerInfo};

    use super::*;

    #[test]
    fn a_flood_of_denials_and_alerts_is_cut_and_not_refused() {
        let text = "é".repeat(5000);
        let exit = Some(Exit {
            denied: vec![Denial { target: text.clone(), reason: text.clone() }; 100],
            alerts: vec![Alert { tripwire: 1, detail: text }; 100],
            ..Exit::default()
        });
        let report =
            Report { ended: vec![Ended { exit, ..Ended::default() }], ..Report::default() };
        let exit = bounded(report).unwrap().ended.remove(0).exit.unwrap();
        assert_eq!((exit.denied.len(), exit.alerts.len()), (MAX_LISTED, MAX_LISTED));
        assert!(exit.encoded_len() < 2 * MAX_INLINE_BYTES);
    }

    #[test]
    fn news_of_an_upgrade_is_bounded_like_a_greeting() {
        let upgraded = vec![Upgraded { serial: 1, failure: "é".repeat(5000) }; 100];
        let kept = bounded(Report { upgraded, ..Report::default() }).unwrap().upgraded;
        assert_eq!((kept.len(), kept[0].failure.len()), (MAX_LISTED, MAX_REASON_BYTES));
        let info = Some(WorkerInfo { host_kernel: "6".repeat(200), ..WorkerInfo::default() });
        assert!(bounded(Report { info, ..Report::default() }).is_err());
    }
}
