//! Counts every hold again, for tests to compare with what the records say.

use std::collections::BTreeMap;

use super::blobs::key;
use crate::format::Records;

pub fn assert_holders_add_up(records: &Records) {
    let (mut manifests, mut blobs) = (Vec::new(), Vec::new());
    for single in records.singles.values() {
        manifests.extend([&single.spec().template_digest, &single.saved]);
        let inputs = single.inputs.iter().flat_map(|inputs| inputs.blobs());
        blobs.extend(inputs.map(|digest| key(&single.tenant, digest)));
    }
    for batch in records.batches.values() {
        manifests.extend(batch.shapes.iter().map(|spec| &spec.template_digest));
        blobs.extend(batch.blobs.keys().cloned());
    }
    for tenant in records.tenants.values() {
        manifests.extend(tenant.templates.values().map(|alias| &alias.digest));
        for snapshot in tenant.snapshots.values() {
            manifests.extend([&snapshot.saved, &snapshot.spec.as_ref().unwrap().template_digest]);
        }
    }
    blobs.extend(records.history.iter().flat_map(|segment| segment.blobs.keys().cloned()));
    for stored in records.packages.values() {
        blobs.extend(stored.blobs().map(|digest| key(&stored.tenant, digest)));
    }
    for manifest in records.manifests.values() {
        blobs.extend(manifest.blobs().map(|digest| key(&manifest.tenant, digest)));
    }
    let stated = records.manifests.iter().map(|(digest, one)| (digest, one.holders));
    assert_eq!(BTreeMap::from_iter(stated), tally(manifests), "manifests' holders have drifted");
    let stated = records.blobs.iter().map(|(key, one)| (key, one.holders));
    let held = BTreeMap::from_iter(stated.filter(|(_, holders)| *holders > 0));
    assert_eq!(held, tally(&blobs), "blobs' holders have drifted");
}

fn tally<'a>(holds: impl IntoIterator<Item = &'a String>) -> BTreeMap<&'a String, u32> {
    let mut counts = BTreeMap::new();
    for name in holds.into_iter().filter(|name| !name.is_empty()) {
        *counts.entry(name).or_default() += 1;
    }
    counts
}
