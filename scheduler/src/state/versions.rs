//! What runs where, and what is behind.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use mayfly_proto::public::Version;
use mayfly_proto::software::PARTS;
use mayfly_proto::types::Part;

use super::State;

/// Debian's order: what precedes the last hyphen decides, and then the rest.
pub(super) fn compare(one: &str, other: &str) -> Ordering {
    let [one, other] = [one, other].map(|text| text.rsplit_once('-').unwrap_or((text, "")));
    compare_runs(one.0, other.0).then_with(|| compare_runs(one.1, other.1))
}

fn compare_runs(mut one: &str, mut other: &str) -> Ordering {
    while !(one.is_empty() && other.is_empty()) {
        match take_run(&mut one).cmp(&take_run(&mut other)) {
            Ordering::Equal => {}
            order => return order,
        }
    }
    Ordering::Equal
}

/// Takes off some text and the number after it, and returns their sort key. In text, a tilde comes
/// before the end, and letters before signs. A number may be too long for any integer.
fn take_run<'a>(rest: &mut &'a str) -> (Vec<i16>, usize, &'a str) {
    let mut take_until = |is_digit: bool| {
        let end = rest.find(|next: char| next.is_ascii_digit() == is_digit);
        let taken;
        (taken, *rest) = rest.split_at(end.unwrap_or(rest.len()));
        taken
    };
    let (text, number) = (take_until(true), take_until(false).trim_start_matches('0'));
    let weigh = |byte: u8| match byte {
        b'~' => -1,
        letter if letter.is_ascii_alphabetic() => letter.into(),
        sign => i16::from(sign) + 256,
    };
    (text.bytes().map(weigh).chain([0]).collect(), number.len(), number)
}

impl State {
    /// By part, and then from the highest version down.
    pub fn version_views(&self) -> Vec<Version> {
        let (records, mut found) = (&self.records, BTreeMap::<(Part, &str), Version>::new());
        for (&number, worker) in records.workers.iter().filter(|(_, one)| !one.quarantined) {
            let (Some(info), jobs) = (&worker.info, &self.index.loads[number as usize].jobs) else {
                continue;
            };
            for part in PARTS {
                let view = found.entry((part, info.version_of(part))).or_default();
                view.workers.push(worker.name.clone());
                if part != Part::GuestKernel {
                    view.running += u32::try_from(jobs.len()).unwrap_or_default();
                }
            }
            for job in jobs.iter().filter_map(|id| records.placed(id)) {
                found.entry((Part::GuestKernel, records.kernel_of(&job))).or_default().running += 1;
            }
        }
        let resting = records.singles.values().filter(|single| single.worker() == 0);
        let snapshots = records.tenants.values().flat_map(|tenant| tenant.snapshots.values());
        let digests = resting.map(|one| &one.saved).chain(snapshots.map(|one| &one.saved));
        for saved in digests.filter_map(|digest| records.saved(digest)) {
            found.entry((Part::GuestKernel, &saved.kernel)).or_default().saved += 1;
        }
        for part in PARTS {
            let stored = records.packages.keys();
            let stored =
                stored.filter(|name| records.package(name).is_some_and(|one| one.provides(part)));
            // One that covers every part is shown for those that number their versions that way.
            let revoked = records.all_revocations().filter(|one| {
                one.covers(part, &one.version)
                    && (records.revocations[&one.version].by_part.len() < PARTS.len()
                        || one.version.starts_with('v') == (part == Part::Firecracker))
            });
            let current = records.current.get(&part.into());
            for version in stored.chain(revoked.map(|one| &one.version)).chain(current) {
                found.entry((part, version)).or_default();
            }
        }
        found.retain(|(_, version), _| !version.is_empty());

        let mut views = Vec::new();
        for part in PARTS {
            let mut versions = Vec::from_iter(found.extract_if(.., |key, _| key.0 == part));
            versions.sort_by(|((_, one), _), ((_, other), _)| compare(other, one));
            let current = records.current.get(&part.into()).map(String::as_str);
            let highest = versions.iter().find(|(_, view)| !view.workers.is_empty());
            let standard = current.or(highest.map(|((_, version), _)| *version));
            for ((_, version), mut view) in versions {
                view.workers.sort();
                views.push(Version {
                    part: part.into(),
                    version: version.into(),
                    package: records.package(version).filter(|one| one.provides(part)).cloned(),
                    current: current == Some(version),
                    behind: standard.is_some_and(|standard| compare(version, standard).is_lt()),
                    revocation: records.revocation(part, version).cloned(),
                    ..view
                });
            }
        }
        views
    }
}
