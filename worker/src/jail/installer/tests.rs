//! The installer, with a step that only writes down what it was given.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use mayfly_proto::limits::MAX_REASON_BYTES;
use parking_lot::{Mutex, MutexGuard};
use tempfile::TempDir;

use super::*;

const VERSION: &str = "9.9.9+test-amd64";
const NAME: &str = "linux-image-9.9.9+test-amd64";

/// A program can't run while a child that another thread has just forked has it open for writing.
static ALONE: Mutex<()> = Mutex::new(());

struct Host(TempDir, #[expect(dead_code, reason = "it is held")] MutexGuard<'static, ()>);

impl Host {
    fn new() -> Self {
        let host = Self(TempDir::new().unwrap(), ALONE.lock());
        host.sh("mkdir home path; touch digests");
        host.step(r#"echo "$1 $2 $([ -z "$3" ] || sha256sum <"$3")" >>calls"#);
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("bash");
        shell.args(["-ec", &format!("umask 022; chmod 755 .; {script}")]).current_dir(&self.0);
        shell.env("publish", concat!(env!("CARGO_MANIFEST_DIR"), "/../ops/tests/publish"));
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    fn step(&self, script: &str) {
        self.sh(&format!(
            "cat >step <<'END'\n#!/bin/sh\ncd ${{0%/*}}\n{script}\nEND\nchmod +x step"
        ));
    }

    fn calls(&self) -> String {
        self.sh("cat calls 2>/dev/null || true; rm -f calls")
    }

    /// Returns its SHA-256.
    fn deb(&self, file: &str, name: &str, image: &str) -> String {
        self.sh(&format!(
            "rm -rf tree; mkdir -p tree/DEBIAN tree/boot; echo {file} >tree/boot/{image}
            printf '%s\n' 'Package: {name}' 'Version: 1' 'Architecture: amd64' >tree/DEBIAN/control
            dpkg-deb --build tree {file} >&2; sha256sum <{file} | cut -c-64"
        ))
    }

    fn kernel(&self, file: &str) -> String {
        self.deb(file, NAME, &format!("vmlinuz-{VERSION}"))
    }

    /// Programs that say they are this version.
    fn programs(&self, folder: &str, ending: &str, version: &str) {
        self.sh(&format!(
            r#"mkdir -p {folder}; for name in Firecracker Jailer; do file={folder}/${{name,}}{ending}
            printf '#!/bin/sh\necho %s {version}\n' $name >$file; chmod +x $file; done"#
        ));
    }

    /// A trusted `VERSION.tgz`, laid out like an official one.
    fn release(&self, version: &str, really: &str) {
        let ending = format!("-{version}-x86_64");
        self.programs(&format!("release{ending}"), &ending, really);
        self.sh(&format!(
            "echo symbols >release{ending}/firecracker{ending}.debug
            tar -czf {version}.tgz release{ending}; sha256sum {version}.tgz >>digests"
        ));
    }

    fn installer(&self, apt: bool, has_digests: bool) -> Installer {
        let digests = has_digests.then(|| self.path("digests"));
        let trust = Trust { apt, digests, kernel_step: Some(self.path("step")) };
        let mut installer = Installer::new(trust, &self.path("home"), None);
        installer.programs.environment.push(("APT_CONFIG", self.path("apt.conf").into()));
        installer
    }

    /// As after a reboot, which leaves no home.
    fn start_with_firecracker(&self) -> Installer {
        self.sh("rm -r home; mkdir home");
        let [firecracker, jailer] = ["path/firecracker", "path/jailer"].map(|name| self.path(name));
        let shelf = Shelf::open(&self.path("home"), [&firecracker, &jailer]).unwrap();
        Installer { shelf: Some(shelf), ..self.installer(false, true) }
    }

    fn firecracker_in_use(&self) -> String {
        let versions = self.sh("home/vmm/firecracker; home/vmm/jailer");
        let [_, firecracker, _, jailer] = Vec::from_iter(versions.split_whitespace())[..] else {
            panic!("{versions}")
        };
        assert_eq!(firecracker, jailer);
        jailer.into()
    }

    fn install(&self, installer: &mut Installer, version: &str, file: Option<&str>) -> Result<()> {
        let request = if version.starts_with('v') {
            Request::Firecracker { version: version.into() }
        } else {
            Request::Kernel { version: version.into() }
        };
        let done =
            installer.handle(&request, file.map(|file| File::open(self.path(file)).unwrap()));
        assert!(!self.path("home").join(COPY).exists());
        done
    }
}

#[track_caller]
fn refused(result: Result<()>, words: &str) -> String {
    let error = format!("{:#}", result.unwrap_err());
    assert!(error.contains(words), "no {words:?} in {error:?}");
    error
}

#[test]
fn a_kernel_reaches_the_step_only_while_its_digest_is_listed() {
    let host = Host::new();
    let (sum, mut installer) = (host.kernel("a.deb"), host.installer(false, true));
    refused(host.install(&mut installer, VERSION, Some("a.deb")), &format!("{sum}: it is not in"));
    assert_eq!(host.calls(), "");

    host.sh("sha256sum a.deb >digests");
    host.install(&mut installer, VERSION, Some("a.deb")).unwrap();
    assert_eq!(host.calls(), format!("install {VERSION} {sum}  -"));

    host.sh("sed -i 's/^/# /' digests");
    refused(host.install(&mut installer, VERSION, Some("a.deb")), "does not trust");
    refused(host.install(&mut installer, "../x", Some("a.deb")), "is not a version");
    refused(host.install(&mut installer, VERSION, Some("/dev/zero")), "not a regular file");
    File::create(host.path("huge")).unwrap().set_len(MAX_PACKAGE_BYTES + 1).unwrap();
    refused(host.install(&mut installer, VERSION, Some("huge")), "over 1024 MiB");
    assert_eq!(host.calls(), "");
}

#[test]
fn a_trusted_package_must_be_the_kernel_named() {
    let host = Host::new();
    host.deb("other.deb", "linux-image-9.9.8+test-amd64", &format!("vmlinuz-{VERSION}"));
    host.deb("meta.deb", NAME, "README");
    host.sh("echo text >text.deb; sha256sum *.deb >digests");
    let mut installer = host.installer(false, true);
    refused(host.install(&mut installer, VERSION, Some("other.deb")), "it is not linux-image-9");
    refused(host.install(&mut installer, VERSION, Some("meta.deb")), "has no vmlinuz-9");
    refused(host.install(&mut installer, VERSION, Some("text.deb")), "dpkg-deb failed");
    assert_eq!(host.calls(), "");
}

#[test]
fn a_rollback_needs_the_kernel_to_be_installed_and_never_uses_an_untrusted_file() {
    let host = Host::new();
    let (running, mut installer) = (host.sh("uname -r"), host.installer(false, true));
    refused(host.install(&mut installer, VERSION, None), "this host does not have");
    host.kernel("untrusted.deb");
    for package in [None, Some("untrusted.deb")] {
        host.install(&mut installer, &running, package).unwrap();
        assert_eq!(host.calls(), format!("install {running}"));
    }
    installer.handle(&Request::ConfirmKernel, None).unwrap();
    assert_eq!(host.calls(), format!("confirm {running}"));
}

#[test]
fn a_failed_step_is_told_by_its_last_words() {
    let host = Host::new();
    host.step(r"seq 100000; printf '\033[1m/boot is full\n' >&2; exit 3");
    let failed = host.installer(false, true).handle(&Request::ConfirmKernel, None);
    let error = refused(failed, "100000 | [1m/boot is full");
    assert!(error.contains("exit status: 3") && error.len() < MAX_REASON_BYTES, "{error}");
    assert_eq!(host.sh("wc -l <home/install.log"), "100001");
}

#[test]
fn apt_vouches_only_for_what_a_signed_list_has_under_that_name() {
    let host = Host::new();
    let sum = host.kernel("a.deb");
    host.kernel("twin.deb");
    let root = host.0.path().display();
    host.sh(&format!(
        r#"mkdir -p apt/etc/apt/{{apt.conf,preferences}}.d apt/var/{{lib/apt/lists,cache/apt}}
        echo 'Dir "{root}/apt"; Dir::State::status "/dev/null"; APT::Sandbox::User "root";
            Acquire::GzipIndexes "true";' >apt.conf
        $publish ours a.deb; $publish strange a.deb; cp -r ours unsigned
        cd unsigned/dists/test; sed '1,/^$/d; /BEGIN PGP/,$d' InRelease >Release; rm InRelease"#
    ));
    let mut installer = host.installer(true, false);
    let mut install = |sources: &[(&str, &str)], version, file| {
        let line = |(options, folder): &_| {
            format!(
                "deb [signed-by={root}/ours/key.gpg {options}] copy:{root}/{folder} test main\n"
            )
        };
        let sources = String::from_iter(sources.iter().map(line));
        fs::write(host.path("apt/etc/apt/sources.list"), sources).unwrap();
        host.install(&mut installer, version, Some(file))
    };
    refused(install(&[("", "strange")], VERSION, "a.deb"), "apt-get update failed");
    for folder in ["strange", "unsigned"] {
        for options in ["trusted=yes", "allow-insecure=yes"] {
            refused(install(&[(options, folder)], VERSION, "a.deb"), "no signed package list");
        }
    }
    refused(install(&[("", "ours")], VERSION, "twin.deb"), "no signed package list");
    refused(install(&[("", "ours")], "9.9.8+test-amd64", "a.deb"), "no signed package list");
    assert_eq!(host.calls(), "");

    install(&[("", "missing"), ("", "ours")], VERSION, "a.deb").unwrap();
    assert_eq!(host.calls(), format!("install {VERSION} {sum}  -"));
}

#[test]
fn digests_are_read_as_people_save_them() {
    let host = Host::new();
    let (sum, other, path) = ("ab12".repeat(16), "cd34".repeat(16), host.path("digests"));
    let verdict = |text: &str| {
        fs::write(&path, text.replace("SUM", &sum).replace("OTHER", &other)).unwrap();
        digests::List::read(&path)?.require(&sum)
    };
    for text in [
        "SUM",
        "SUM  a b.deb\n",
        "\u{feff}SUM *a.deb\r\n",
        "# patches\r\n\r\nOTHER  b\r\n \tSUM\ta.deb # CVE\r\n",
        "# patches\rSUM\r",
        "OTHER\n\u{feff}SUM#why",
        "Hash: SHA256\n\\SUM  a\\\\b",
        "SHA256 (a=b.deb) = SUM # x=y",
        "SHA2-256(a.deb)= SUM",
        "sha256:SUM",
        &sum.to_uppercase(),
    ] {
        verdict(text).unwrap_or_else(|error| panic!("{text:?}: {error}"));
    }
    for text in ["", "# SUM", "OTHER  SUM", "OTHER # SUM", "SHA256 (SUM) = OTHER"] {
        assert!(refused(verdict(text), "it is not in").ends_with("digests"), "{text}");
    }
    for text in ["\nSUM0", "\na.deb SUM", "\nSHA512 (a) = SUM"] {
        refused(verdict(text), "line 2 starts with no SHA-256");
    }
    refused(verdict("a\0b\0"), "save it as UTF-8");
}

#[test]
fn nobody_else_may_be_able_to_change_the_digests_or_the_step() {
    let host = Host::new();
    let check = |name| owner::require_roots_own(&host.path(name));
    let chmod = |name, mode| fs::set_permissions(host.path(name), Permissions::from_mode(mode));
    host.sh("mkdir open; touch open/file; ln -s ../digests open/link");
    symlink("open/link", host.path("chain")).unwrap();
    check("chain").unwrap();
    chmod("open", 0o775).unwrap();
    refused(check("open/file"), "others can write to");
    refused(check("chain"), "others can write to");
    chmod("open", 0o1777).unwrap();
    check("open/file").unwrap();
    refused(check("open"), "not a regular file");
    if rustix::process::geteuid().is_root() {
        host.sh("chown 1000 open/file");
        refused(check("open/file"), "belongs to uid 1000");
    }

    // They are checked at each use, too.
    host.kernel("a.deb");
    host.sh("sha256sum a.deb >digests");
    let mut installer = host.installer(false, true);
    for name in ["step", "digests"] {
        chmod(name, 0o757).unwrap();
        refused(
            host.install(&mut installer, VERSION, Some("a.deb")),
            &format!("{name}; use chmod"),
        );
    }
    assert_eq!(host.calls(), "");
}

#[test]
fn a_swap_of_firecracker_lasts_and_can_be_undone() {
    let host = Host::new();
    host.programs("path", "", "v1.18.0");
    let mut installer = host.start_with_firecracker();
    for version in ["v1.19.0", "v1.20.0", "v1.21.0"] {
        host.release(version, version);
        host.install(&mut installer, version, Some(&format!("{version}.tgz"))).unwrap();
        assert_eq!(host.firecracker_in_use(), version);
    }
    let mut installer = host.start_with_firecracker();
    assert_eq!(host.firecracker_in_use(), "v1.21.0");
    assert_eq!(host.sh("ls -d home.firecracker/*/ | wc -l"), "2");
    refused(host.install(&mut installer, "v1.19.0", None), "this host does not have");
    for version in ["v1.20.0", "v1.18.0", "v1.20.0"] {
        host.install(&mut installer, version, None).unwrap();
        assert_eq!(host.firecracker_in_use(), version);
    }
}

#[test]
fn the_later_of_a_rollout_and_a_change_on_path_wins() {
    let host = Host::new();
    host.programs("path", "", "v1.18.0");
    host.release("v1.19.0", "v1.19.0");
    let mut installer = host.start_with_firecracker();
    host.programs("path", "", "v1.18.1");
    host.install(&mut installer, "v1.19.0", Some("v1.19.0.tgz")).unwrap();
    host.start_with_firecracker();
    assert_eq!(host.firecracker_in_use(), "v1.19.0");
    for version in ["v1.20.0", "v1.18.1"] {
        host.programs("path", "", version);
        host.start_with_firecracker();
        assert_eq!(host.firecracker_in_use(), version);
    }
}

#[test]
fn a_refused_firecracker_changes_nothing() {
    let host = Host::new();
    host.programs("path", "", "v1.18.0");
    let mut installer = host.start_with_firecracker();
    host.release("v1.16.1", "v1.16.1");
    host.release("v1.19.0", "v1.18.5");
    host.sh("head -c 100 v1.19.0.tgz >cut.tgz; sha256sum cut.tgz >>digests; echo >untrusted.tgz");
    for (version, file, words) in [
        ("v1.16.1", "v1.16.1.tgz", "1.17 or later"),
        ("v1.19.0", "v1.19.0.tgz", "and not v1.19.0"),
        ("v1.20.0", "v1.19.0.tgz", "has no firecracker-v1.20.0-x86_64"),
        ("v1.19.0", "cut.tgz", "can't unpack"),
        ("v1.19.0", "untrusted.tgz", "does not trust"),
    ] {
        refused(host.install(&mut installer, version, Some(file)), words);
    }
    assert_eq!(host.firecracker_in_use(), "v1.18.0");
    assert_eq!(host.sh("ls home.firecracker"), "");
}
