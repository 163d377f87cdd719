//! Random layers against the plainest reading of the OCI specification: first a layer's whiteouts,
//! and then its other entries in order.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(5);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

#[derive(Clone, Debug)]
enum Step {
    File { size: usize },
    Folder { mode: u32 },
    Link { target: String },
    Whiteout,
    Opaque,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Thing {
    File { seed: usize, size: usize },
    Folder { mode: u32 },
}

#[derive(Default)]
struct Model {
    things: BTreeMap<String, Thing>,
    files: usize,
}

impl Model {
    /// Leaves out of the layer the steps that would be refused.
    fn apply(&mut self, steps: &[(String, Step)]) -> Layer {
        for (path, step) in steps {
            match step {
                Step::Whiteout => self.remove(path),
                Step::Opaque => self.things.retain(|other, _| !is_below(other, path)),
                _ => {}
            }
        }
        let mut new_files: Vec<&str> = Vec::new();
        let mut layer = layer();
        for (path, step) in steps {
            let thing = match (step, path.rsplit_once('/').unwrap_or((".", path))) {
                (Step::Whiteout, (folder, name)) => {
                    layer = layer.file(format!("{folder}/.wh.{name}"), "");
                    continue;
                }
                (Step::Opaque, _) => {
                    layer = layer.file(format!("{path}/.wh..wh..opq"), "");
                    continue;
                }
                _ if new_files.iter().any(|file| is_below(path, file)) => continue,
                (&Step::File { size }, _) => {
                    self.files += 1;
                    layer = layer.file(path, noise(self.files, size));
                    Thing::File { seed: self.files, size }
                }
                (&Step::Folder { mode }, _) => {
                    layer = layer.folder(path, mode);
                    Thing::Folder { mode }
                }
                (Step::Link { target }, _) => match self.things.get(target) {
                    Some(&file @ Thing::File { .. }) => {
                        layer = layer.link(path, target);
                        file
                    }
                    _ => continue,
                },
            };
            for (end, _) in path.match_indices('/') {
                if !matches!(self.things.get(&path[..end]), Some(Thing::Folder { .. })) {
                    self.things.insert(path[..end].into(), Thing::Folder { mode: 0o755 });
                }
            }
            new_files.retain(|file| file != path);
            if matches!(thing, Thing::File { .. }) {
                self.remove(path);
                new_files.push(path);
            }
            self.things.insert(path.clone(), thing);
        }
        layer
    }

    fn remove(&mut self, path: &str) {
        self.things.retain(|other, _| other != path && !is_below(other, path));
    }
}

fn is_below(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'))
}

fn path() -> impl Strategy<Value = String> {
    let names = prop::collection::vec(prop::sample::select(&["a", "b", "-"][..]), 1..4);
    names.prop_map(|names| names.join("/"))
}

fn step() -> impl Strategy<Value = Step> {
    let size = prop_oneof![0..200_usize, 4000..4200_usize, 0..20_000_usize, 0..600_000_usize];
    prop_oneof![
        4 => size.prop_map(|size| Step::File { size }),
        3 => (0..0o7777_u32).prop_map(|mode| Step::Folder { mode }),
        4 => path().prop_map(|target| Step::Link { target }),
        1 => Just(Step::Whiteout),
        1 => Just(Step::Opaque),
    ]
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn layers_add_up_as_in_the_model(
        layers in prop::collection::vec(prop::collection::vec((path(), step()), 0..25), 1..5),
    ) {
        let mut model = Model::default();
        let files = files_of(layers.iter().map(|steps| model.apply(steps)));
        prop_assert_eq!(Vec::from_iter(files.0.keys().skip(1)), Vec::from_iter(model.things.keys()));
        for (path, thing) in &model.things {
            let item = &files.0[path];
            match *thing {
                Thing::Folder { mode } => prop_assert_eq!(item.mode, 0o40000 | u64::from(mode)),
                Thing::File { seed, size } => {
                    prop_assert!(item.contents == noise(seed, size), "{}", path);
                    let names = model.things.values().filter(|other| *other == thing).count();
                    prop_assert_eq!(item.links, names as u64);
                }
            }
        }
    }
}
