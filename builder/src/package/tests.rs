use std::fs;
use std::path::PathBuf;

use aws_lc_rs::digest::{self, SHA256};
use flate2::write::GzEncoder;
use tempfile::TempDir;

use super::*;

const VERSION: &str = "6.12.9+deb12-amd64";

fn scratch() -> Result<File> {
    Ok(tempfile::tempfile()?)
}

fn put(home: &TempDir, path: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = home.path().join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    path
}

fn tgz(paths: &[&str]) -> Vec<u8> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for path in paths {
        let mut header = tar::Header::new_gnu();
        header.set_size(path.len() as u64);
        archive.append_data(&mut header, path, path.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

fn deb(paths: &[&str]) -> Vec<u8> {
    let mut archive = ar::Builder::new(Vec::new());
    for (name, bytes) in [
        ("debian-binary", b"2.0\n".into()),
        ("control.tar.gz", tgz(&["control"])),
        ("data.tar.gz", tgz(paths)),
    ] {
        archive
            .append(&ar::Header::new(name.into(), bytes.len() as u64), bytes.as_slice())
            .unwrap();
    }
    archive.into_inner().unwrap()
}

fn bz_image(version: &str) -> Vec<u8> {
    let mut image = vec![0; 0x300];
    image[0x202..0x206].copy_from_slice(b"HdrS");
    image[0x20f] = 1;
    [&image, version.as_bytes(), b" (builder) #1 SMP\0"].concat()
}

#[track_caller]
fn assert_refused(package: Result<LocalPackage>, words: &str) {
    let error = format!("{:#}", package.err().expect("it is refused"));
    assert!(error.contains(words), "{error}");
}

#[test]
fn a_debian_package_keeps_its_digest_and_says_what_it_lacks() {
    let home = TempDir::new().unwrap();
    let read = |bytes: &[u8]| LocalPackage::debian_kernel(&put(&home, "any name", bytes));
    let image = format!("./boot/vmlinuz-{VERSION}");
    for parent in ["lib", "usr/lib"] {
        let whole = deb(&[&image, &format!("./{parent}/modules/{VERSION}/modules.builtin")]);
        let package = read(&whole).unwrap();
        assert_eq!(package.version, VERSION);
        assert_eq!(package.sha256, hex::encode(digest::digest(&SHA256, &whole)));
        assert_refused(read(&whole[..whole.len() - 9]), "cut short");
        let mut renamed = whole.clone();
        let name = whole.windows(14).position(|name| name == b"control.tar.gz").unwrap();
        renamed[name..name + 14].copy_from_slice(b"/5            ");
        assert_eq!(read(&renamed).unwrap().version, VERSION);
        let mut flipped = whole.clone();
        flipped[whole.len() - 7] ^= 1;
        assert_refused(read(&flipped), "damaged");
    }
    assert_refused(read(&deb(&["./usr/share/doc/copyright"])), "holds 0 kernels");
    assert_refused(read(&deb(&[&image])), "modules are in another package");
    assert_refused(
        read(&deb(&["boot/vmlinuz-$(x)", "lib/modules/$(x)/modules.builtin"])),
        "not a version",
    );
    for other in [&b""[..], b"<html>404</html>", &bz_image(VERSION)] {
        assert_refused(read(other), "not a Debian package");
    }
    assert_refused(LocalPackage::debian_kernel(home.path()), "not a plain file");
}

#[test]
fn loose_files_pack_alike_from_any_folder_on_the_way_to_the_modules() {
    let home = TempDir::new().unwrap();
    let (image, modules) =
        (put(&home, "vmlinuz", bz_image(VERSION)), format!("lib/modules/{VERSION}"));
    put(&home, &format!("{modules}/modules.builtin"), "");
    put(&home, &format!("{modules}/kernel/fs/erofs.ko"), "module");
    put(&home, "lib/modules/5.0/modules.builtin", "");
    std::os::unix::fs::symlink("/", home.path().join(&modules).join("build")).unwrap();
    let read = |image: &Path, folder: &str| {
        LocalPackage::loose_kernel(image, &home.path().join(folder), scratch)
    };

    let first = read(&image, &modules).unwrap();
    let inside = [
        format!("boot/vmlinuz-{VERSION}"),
        format!("{modules}/kernel/fs/erofs.ko"),
        format!("{modules}/modules.builtin"),
    ];
    assert_eq!(files_in(&first.bytes).unwrap(), inside);
    for folder in ["", "lib", "lib/modules/", &format!("{modules}/kernel/..")] {
        assert_eq!(read(&image, folder).unwrap().sha256, first.sha256, "{folder}");
    }
    assert_refused(read(&image, "lib/modules/5.0"), "the modules are for 5.0");
    assert_refused(read(&image, &format!("{modules}/kernel")), "holds no modules.builtin");
    assert_refused(read(&put(&home, "initrd", [7; 4096]), ""), "not an x86 kernel");

    let elf = put(&home, "vmlinux", b"\x7fELF");
    assert_eq!(read(&elf, "lib/modules/5.0").unwrap().version, "5.0");
    assert_refused(read(&elf, ""), "give the folder of one");
}

#[test]
fn firecracker_comes_with_its_own_jailer() {
    let home = TempDir::new().unwrap();
    let read =
        |paths: &[&str]| LocalPackage::firecracker_release(&put(&home, "release", tgz(paths)));
    let release = [
        "r/firecracker-v1.18.0-x86_64.debug",
        "r/firecracker-v1.18.0-x86_64",
        "r/jailer-v1.18.0-x86_64",
    ];
    assert_eq!(read(&release).unwrap().version, "v1.18.0");
    assert_refused(read(&release[..2]), "holds no jailer");
    assert_refused(read(&["firecracker-v1.18.0-aarch64"]), "holds no firecracker for x86_64");
    assert_refused(read(&[release[1], "jailer-v1.17.0-x86_64"]), "the jailer of v1.17.0");

    ["firecracker", "jailer"].into_iter().for_each(|name| drop(put(&home, name, name)));
    let loose =
        LocalPackage::loose_firecracker(home.path(), "v1.19.0-dev".into(), scratch).unwrap();
    let mut bytes = Vec::new();
    loose.bytes.clone().read_to_end(&mut bytes).unwrap();
    let again = LocalPackage::firecracker_release(&put(&home, "release", bytes)).unwrap();
    assert_eq!((again.version, again.sha256), (loose.version, loose.sha256));
}

#[test]
fn a_mangled_kernel_is_refused_or_has_a_plain_version() {
    let home = TempDir::new().unwrap();
    let modules = format!("lib/modules/{VERSION}/modules.builtin");
    put(&home, &modules, "");
    mayfly_fuzz::fuzz(300, &[deb(&[&format!("boot/vmlinuz-{VERSION}"), &modules])], |bytes| {
        if let Ok(package) = LocalPackage::debian_kernel(&put(&home, "deb", bytes)) {
            check_version(&package.version).unwrap();
        }
    });
    mayfly_fuzz::fuzz(300, &[bz_image(VERSION)], |bytes| {
        let image = put(&home, "vmlinuz", bytes);
        if let Ok(package) = LocalPackage::loose_kernel(&image, home.path(), scratch) {
            assert_eq!(package.version, VERSION);
        }
    });
}
