# shellcheck shell=bash disable=SC2034 # The variables are for the scripts that source this one.
# Where things are on this machine, and how the ops scripts speak.
set -euo pipefail
shopt -s inherit_errexit

checkout=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
cache=${MAYFLY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/mayfly}
release_dir=$(cd "$checkout" && realpath -m "${CARGO_TARGET_DIR:-target}/release")
# After the caller's own folders, the order is the one in which mayfly looks for programs.
PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH:/usr/local/sbin:/usr/sbin:/sbin:$cache/bin

say() {
    echo "mayfly: $*" >&2
}

die() {
    say "$@"
    exit 1
}

have() {
    type -P "$1" >/dev/null
}

# /dev/kvm alone proves nothing: some hosts offer one that cannot run a stock kernel.
kvm_usable() {
    [[ -e /dev/kvm ]] && grep -qE '^flags.* (vmx|svm)( |$)' /proc/cpuinfo
}

# Leaves the caller's folder, stdin and stdout alone: they belong to the user's command.
build_release() {
    (cd "$checkout" && cargo build --release --locked --target-dir "${release_dir%/*}") </dev/null >&2
}
