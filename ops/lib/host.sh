# shellcheck shell=bash
# What this machine has, and how scripts speak. `mayfly setup` carries this file, so it names no checkout.
set -euo pipefail
shopt -s inherit_errexit

cache=${MAYFLY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/mayfly}
# After the caller's own folders, the order is the one in which mayfly looks for programs.
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin:$cache/bin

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

require_platform() {
    [[ $(uname -sm) == 'Linux x86_64' ]] || die "only Linux on x86_64 is supported for now, and this is $(uname -sm)"
}

# /dev/kvm alone proves nothing: some hosts offer one that cannot run a stock kernel.
kvm_usable() {
    [[ -e /dev/kvm ]] && grep -qE '^flags.* (vmx|svm)( |$)' /proc/cpuinfo
}
