//! A template from an image of this machine's own programs.

use std::fs;

use serde_json::json;

use crate::harness::{Fleet, Layer, row, saved_image};

#[test]
fn an_image_runs_with_its_settings_and_with_its_start_command_under_way() {
    let (fleet, folder) = (Fleet::shared(), tempfile::tempdir().unwrap());
    let layer = Layer::of_programs(&["/bin/sh", "/bin/sleep", "/usr/bin/id"]).folder("srv");
    let config = json!({"Env": ["GREETING=hello"], "User": "1234:5678", "WorkingDir": "/srv"});
    fs::write(folder.path().join("tiny.tar"), saved_image(config, &[&layer.finish()])).unwrap();
    let build = || {
        let build = fleet.mayfly("template build tiny --image tiny.tar").in_folder(&folder);
        build
            .args(["--start", "echo $$ >pid; exec sleep 1d", "--ready", "[ -s pid ]"])
            .finish()
            .expect(0)
    };
    assert_eq!(build().text(), "tiny\n");
    assert_eq!(build().stderr, "");

    let script = "read pid <pid; kill -0 $pid && echo $GREETING $(id -u):$(id -g) $(pwd -P)";
    assert_eq!(
        fleet.mayfly("run --template tiny -- sh -c").args([script]).ok(),
        "hello 1234:5678 /srv\n"
    );
    row(&fleet.list("template"), json!({"name": "tiny"}));
    fleet.mayfly("template delete tiny").ok();
    fleet.mayfly("run --template tiny -- id").refused("no template");
}
