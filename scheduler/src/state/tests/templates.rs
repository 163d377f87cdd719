//! Templates, the cache of layers, and objects in a bucket.

use mayfly_proto::limits::MIB;
use mayfly_proto::public::PutTemplateRequest;
use mayfly_proto::types::{Bundle, Template};

use super::*;
use crate::format::{Named, PutTemplate, Remember};

pub fn bundle(blob: &str) -> Bundle {
    Bundle { blobs: vec![blob.into()], ..Bundle::default() }
}

impl Fleet {
    /// For the tenant `a`, like the rest.
    pub fn store(&mut self, digest: &str, size: u64) {
        let (tenant, upload, digest) = ("a".into(), short_hash(digest), digest.into());
        let (is_output, in_bucket, data) = (true, true, Bytes::new());
        let blob = StoreBlob { tenant, upload, offset: size, data, digest, is_output, in_bucket };
        self.apply(Op::StoreBlob(blob)).unwrap();
    }

    /// Its digest is its layers' names, one after the other.
    pub fn put(&mut self, name: &str, layers: &[&str], temporary: bool) -> Reply {
        let (digest, layers) = (layers.concat(), layers.iter().map(|blob| bundle(blob)).collect());
        let template = Some(Template { layers, ..Template::default() });
        let request =
            Some(PutTemplateRequest { name: name.into(), template, temporary, source: "".into() });
        self.apply(Op::PutTemplate(PutTemplate { tenant: "a".into(), digest, request }))
    }

    pub fn delete(&mut self, name: &str) {
        self.apply(Op::DeleteTemplate(Named { tenant: "a".into(), name: name.into() })).unwrap();
    }

    pub fn pinned(&self, name: &str) -> Spec {
        let mut spec = Spec { template: name.into(), ..spec(1) };
        self.state.pin("a", &mut spec);
        spec
    }

    fn cache(&mut self, blob: &str) {
        let layers = [(blob.into(), bundle(blob))].into();
        self.apply(Op::Remember(Remember { tenant: "a".into(), layers })).unwrap();
    }

    /// Those that outlive a sweep at this hour.
    pub fn blobs_at(&mut self, hours: u64) -> String {
        self.sweep_at(hours);
        recount::assert_holders_add_up(&self.state.records);
        assert_eq!(self.state.index, Index::of(&self.state.records));
        self.state.records.blobs.keys().map(|key| &key[2..]).collect()
    }
}

#[test]
fn admitted_work_keeps_its_template_and_a_stale_pin_is_refused() {
    let mut fleet = Fleet::new(&[1]);
    assert_eq!(fleet.put("t", &["x"], false).unwrap_err().code(), Code::NotFound);
    ["x", "y"].iter().for_each(|blob| fleet.store(blob, 1));
    fleet.put("t", &["x"], false).unwrap();
    let old = Single { spec: Some(fleet.pinned("t")), ..task("a", 1) };
    fleet.submit("old", old.clone());
    fleet.put("t", &["y"], false).unwrap();
    let mut submit = |id: &str, tenant: &str| {
        let single = Some(Single { tenant: tenant.into(), ..old.clone() }.into());
        let submit = Submit { id: id.into(), single, ..Submit::default() };
        fleet.apply(Op::Submit(submit)).map_or_else(|status| status.code(), |_| Code::Ok)
    };
    assert_eq!(
        [submit("old", "a"), submit("new", "a"), submit("foreign", "b")],
        [Code::Ok, Code::Aborted, Code::FailedPrecondition]
    );
    assert_eq!((fleet.blobs_at(2), fleet.place()), ("xy".into(), "old@1".into()));
    let attempt = Attempt { sandbox_id: "old".into(), number: 1 };
    assert_eq!(["x", "y"].map(|blob| fleet.state.reads_blob(&attempt, blob)), [true, false]);
    fleet.finish(1, "old");
    assert_eq!(fleet.blobs_at(3), "y");
}

#[test]
fn an_open_batch_is_continued_only_on_the_same_templates() {
    let mut fleet = Fleet::new(&[]);
    let mut create = |id: &str, blob| {
        fleet.store(blob, 1);
        fleet.put("t", &[blob], false).unwrap();
        let (id, tenant, shapes, content) =
            (id.into(), "a".into(), vec![fleet.pinned("t")], "same".into());
        let batch = Batch { id, tenant, shapes, content, tasks: 1, ..Batch::default() };
        fleet.apply(Op::CreateBatch(batch)).unwrap()
    };
    assert_eq!([create("b1", "x"), create("b2", "x"), create("b3", "y")], ["b1", "b1", "b3"]);
    fleet.delete("t");
    assert_eq!([fleet.blobs_at(2), fleet.blobs_at(11)], ["xy", ""]);
}

#[test]
fn single_tasks_wait_on_any_number_of_templates() {
    let mut fleet = Fleet::new(&[]);
    for name in (0..300).map(|number| format!("t{number}")) {
        fleet.store(&name, 1);
        fleet.put(&name, &[&name], false).unwrap();
        fleet.submit(&name, Single { spec: Some(fleet.pinned(&name)), ..task("a", 1) });
    }
    assert_eq!(fleet.state.index.accounts["a"].lanes.len(), 1);
}

#[test]
fn the_cache_keeps_a_layer_until_its_template_is_deleted_or_it_goes_unused() {
    let mut fleet = Fleet::new(&[]);
    for blob in ["w", "x", "y", "z"] {
        fleet.store(blob, 1);
        fleet.cache(blob);
    }
    fleet.put("one", &["w", "x"], false).unwrap();
    fleet.put("two", &["w"], true).unwrap();
    fleet.put("step", &["y"], true).unwrap();
    let is_due = |fleet: &Fleet, key| Some(fleet.state.recall("a", key, 10 * HOUR_US)?.1);
    assert_eq!(is_due(&fleet, "y"), Some(false));
    ["one", "step"].iter().for_each(|name| fleet.delete(name));
    assert_eq!(fleet.blobs_at(5), "wyz");
    assert_eq!(["x", "y"].map(|key| is_due(&fleet, key)), [None, Some(true)]);
    fleet.cache("y");
    assert_eq!([11, 16, 25].map(|hours| fleet.blobs_at(hours)), ["wy", "w", ""]);
    assert_eq!(fleet.state.index.accounts["a"].stored_bytes, 0);
}

#[test]
fn the_cache_gives_way_to_the_quota() {
    let mut fleet = Fleet::new(&[]);
    fleet.set_tenant("a", 1, Quota { storage_mib: 100, ..Quota::default() });
    fleet.store("x", 50 * MIB);
    fleet.cache("x");
    assert_eq!(fleet.blobs_at(2), "x");
    fleet.store("y", 45 * MIB);
    fleet.put("t", &["y"], false).unwrap();
    assert_eq!(fleet.blobs_at(4), "y");
    assert!(fleet.state.records.tenants["a"].layers.is_empty());
}

#[test]
fn an_object_outlives_its_blob_by_a_week() {
    let mut fleet = Fleet::new(&[]);
    fleet.store("x", 1);
    let is_needed = [0, 2, 170, 171].map(|hours| {
        fleet.sweep_at(hours);
        fleet.state.needed_objects().contains(&short_hash("x"))
    });
    assert_eq!(is_needed, [true, true, true, false]);
}
