//! Two real kernel packages, which are downloaded once and never installed on this machine.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{mayfly, tool};

/// Debian drops old kernels from its mirrors, so the second is the newest that is not the first.
const DOWNLOAD: &str = r#"
    mkdir -p lists/partial
    apt=(-qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o APT::Sandbox::User=root)
    apt-get "${apt[@]}" update
    other=$(apt-cache "${apt[@]}" pkgnames linux-image-6.12. | grep -e '-cloud-amd64$' |
        grep -vxF "linux-image-$0" | sort --version-sort | tail -n 1)
    [[ $other ]] || { echo "apt offers no second 6.12 cloud kernel; it needs bookworm-security"; exit 1; }
    apt-get "${apt[@]}" download "linux-image-$0" "$other" ||
        { echo "if Debian has dropped $0, delete kernels/default from Mayfly's cache"; exit 1; }
    rm -rf lists ./*.bin
"#;

/// The cache's default kernel and another: each as `uname -r` prints it, and its `.deb` file.
pub fn debian_kernels() -> [(String, PathBuf); 2] {
    let cache = PathBuf::from(mayfly("prepare").word());
    let default = fs::read_to_string(cache.join("kernels/default/version")).unwrap();
    let (default, all) = (default.trim(), cache.join("test-kernels"));
    fs::create_dir_all(&all).unwrap();
    let lock = File::open(&all).unwrap();
    lock.lock().unwrap();
    let folder = all.join(default);
    if !folder.exists() {
        let draft = tempfile::tempdir_in(&all).unwrap();
        tool(Command::new("bash").args(["-euc", DOWNLOAD, default]).current_dir(&draft));
        fs::rename(draft.keep(), &folder).unwrap();
    }
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut kernels = Vec::from_iter(files.map(|file| (version_of(&file), file)));
    kernels.sort_by_key(|(version, _)| version != default);
    kernels.try_into().expect("two packages")
}

fn version_of(package: &Path) -> String {
    let name = package.file_name().unwrap().to_str().unwrap();
    name.trim_start_matches("linux-image-").split('_').next().unwrap().into()
}
