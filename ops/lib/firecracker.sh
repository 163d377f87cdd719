# shellcheck shell=bash
# Finds Firecracker, or installs the pinned official release. Source host.sh first.

firecracker_version=v1.18.0
firecracker_sha256=1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd
firecracker_releases=https://github.com/firecracker-microvm/firecracker/releases/download

have_firecracker() {
    have firecracker && have jailer
}

describe_firecracker() {
    firecracker --version | sed -n 1p
}

# Official releases are linked with musl. A glibc build carries no seccomp filter.
firecracker_is_official() {
    [[ $(describe_firecracker) =~ \ v[0-9.]+$ ]] &&
        ! grep -aqE 'GLIBC_(PRIVATE|2\.)' "$(type -P firecracker)"
}

# Usage: ensure_firecracker FOLDER
ensure_firecracker() (
    local bin=$1 release=$firecracker_version-x86_64 error sum program
    local failed=$bin/.download-failed
    # A copy in FOLDER is ours, and so has to follow the pin.
    if have_firecracker; then
        [[ $(type -P firecracker) == "$bin/firecracker" ]] || return 0
        [[ $(describe_firecracker) != *" $firecracker_version" ]] || return 0
    fi
    # An offline machine that only emulates waits for the network once a day, not on every run.
    if ! kvm_usable && [[ $(find "$failed" -mtime 0 2>/dev/null) ]]; then
        return 0
    fi

    mkdir -p "$bin"
    work=$(mktemp -d "$bin/.download.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    ! kvm_usable || say "downloading Firecracker $firecracker_version"
    if ! error=$(curl -fsSL --connect-timeout 5 --speed-limit 1024 --speed-time 15 -o "$work/release.tgz" \
        "$firecracker_releases/$firecracker_version/firecracker-$release.tgz" 2>&1); then
        error="Firecracker $firecracker_version did not download (${error%%$'\n'*})"
        ! kvm_usable || die "$error; try again, or put firecracker and jailer on PATH"
        say "$error; without usable KVM, only ops/metal needs it"
        touch "$failed"
        return 0
    fi

    sum=$(sha256sum <"$work/release.tgz")
    [[ ${sum%% *} == "$firecracker_sha256" ]] ||
        die "refusing the Firecracker download: its SHA-256 is ${sum%% *}, not $firecracker_sha256"
    tar -xzf "$work/release.tgz" -C "$work" --no-same-owner
    # Firecracker goes last, so that an interrupted upgrade is tried again.
    for program in jailer firecracker; do
        chmod 755 "$work/release-$release/$program-$release"
        mv "$work/release-$release/$program-$release" "$bin/$program"
    done
    rm -f "$failed"
    say "installed Firecracker $firecracker_version in $bin"
)
