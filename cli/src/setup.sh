# shellcheck shell=bash disable=SC2154 # It follows host.sh, packages.sh and firecracker.sh of ops/lib.
# The steps of `mayfly setup`. Only one of the two VMMs is installed.
exec >&2

require_platform
if [[ $* != --no-packages ]]; then
    kvm_usable || host_needs+=("$emulator_need")
    install_packages "${host_needs[@]}"
fi
! kvm_usable || ensure_firecracker "$cache/bin"
