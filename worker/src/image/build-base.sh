#!/bin/bash
# Usage: build-base.sh OUT
#
# Builds the `base` template, Debian 12 with Python and everyday tools, as OUT/root.erofs.
set -euo pipefail
umask 022
export PATH=$PATH:/usr/sbin:/sbin
exec </dev/null >&2

die() {
    echo "mayfly: cannot build the base template: $*"
    exit 1
}

# Runs as root, real or mapped, in mount and PID namespaces of its own. The tree lives in a private
# tmpfs, so however the build ends, no file, mount or process outlasts it.
build() {
    local root=/tmp/root keyring=$1
    local packages=bash,ca-certificates,curl,git,mount,netbase,procps,sudo
    packages+=,python3,python-is-python3,python3-pip,python3-venv
    mount -t tmpfs -o mode=1777 tmpfs /tmp

    # Of the host's apt settings, only those on how to reach a mirror apply.
    apt-config dump Acquire::{http,https,Check-Date,Check-Valid-Until} >/tmp/apt.conf
    echo 'Acquire::Retries "3";' >>/tmp/apt.conf
    cat >/tmp/dpkg.cfg <<CONF
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*
path-include=/usr/share/man/man[1-9]
CONF

    echo "mayfly: installing Debian into the base template (about a minute, once)"
    (cd / && mmdebstrap --mode=root --variant=apt --architectures=amd64 --include="$packages" \
        --keyring="$keyring" --aptopt=/tmp/apt.conf --dpkgopt=/tmp/dpkg.cfg bookworm "$root" \
        "deb http://deb.debian.org/debian bookworm main" \
        "deb http://deb.debian.org/debian bookworm-updates main" \
        "deb http://deb.debian.org/debian-security bookworm-security main") >/tmp/log 2>&1 || {
        tail -n 20 /tmp/log
        die "mmdebstrap failed"
    }

    chroot "$root" useradd --uid 1000 --user-group --create-home --shell /bin/bash user
    install -d -o 1000 -g 1000 "$root/task"
    install -m 440 /dev/null "$root/etc/sudoers.d/user"
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/user"
    # A setting, because an upgrade of Python would bring back a deleted EXTERNALLY-MANAGED.
    printf '[global]\nbreak-system-packages = true\n' >"$root/etc/pip.conf"

    # Every program starts by loading LANG, which is then one file in place of twelve and a search.
    chroot "$root" localedef --quiet --add-to-archive /usr/lib/locale/C.utf8

    # These came from the building host, or differ between a build by root and one by a user.
    echo mayfly >"$root/etc/hostname"
    printf '127.0.0.1\tlocalhost\n::1\tlocalhost\n' >"$root/etc/hosts"
    : >"$root/etc/resolv.conf"
    rm -f "$root"/etc/{machine-id,apt/apt.conf.d/99mmdebstrap}
    find "$root"/{dev,run,tmp} -mindepth 1 -delete

    echo "mayfly: packing the base template"
    # With --preserve-mtime each .pyc still matches its source, which a read-only root depends on.
    mkfs.erofs --quiet --preserve-mtime root.erofs "$root"
}

for tool in mmdebstrap mkfs.erofs apt-config unshare mount chroot; do
    command -v "$tool" >/dev/null || die "$tool is missing; run: mayfly setup"
done
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
[[ -r $keyring ]] || die "debian-archive-keyring is missing; run: mayfly setup"

namespaces=(--mount --pid --mount-proc --kill-child)
if ((EUID != 0)); then
    command -v newuidmap >/dev/null || die "newuidmap is missing; run: mayfly setup"
    namespaces+=(--map-root-user --map-auto)
    unshare "${namespaces[@]}" true ||
        die "it takes user namespaces, and 65536 ids for $(id -un) in /etc/subuid and /etc/subgid" \
            "(see --add-subuids and --add-subgids in usermod(8))"
fi

# Package scripts see none of the caller's environment but its proxies.
environment=("PATH=$PATH:/usr/bin:/bin" LC_ALL=C.UTF-8)
for name in http_proxy https_proxy no_proxy; do
    [[ -z ${!name-} ]] || environment+=("$name=${!name}")
done

cd -- "${1:?usage: build-base.sh OUT}"
trap 'rm -f root.erofs' EXIT
env -i "${environment[@]}" unshare "${namespaces[@]}" \
    bash -euc "$(declare -f die build); build $keyring"
trap - EXIT
