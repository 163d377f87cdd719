#!/bin/bash
# Usage: debian.sh install VERSION [PACKAGE]
#        debian.sh confirm VERSION
#
# The step that changes the kernel of a Debian host that boots through GRUB.
#   install   installs PACKAGE, has GRUB boot VERSION once, and asks for the reboot
#   confirm   makes VERSION the default, now that it runs and has passed the gate
# Between the two, a power cycle brings back the kernel that last worked.
set -euo pipefail
shopt -s inherit_errexit
action=${1:?} version=${2:?} package=${3-}

menu=/boot/grub/grub.cfg
# It is read last, so that it wins over a cloud image's settings.
settings=/etc/default/grub.d/zz-mayfly.cfg

die() {
    echo "$*" >&2
    exit 1
}

# The id of a kernel's entry, behind that of its submenu if there is one.
entry_of() {
    local entry submenu
    entry=$(grep -oE "'gnulinux-[^']+'" "$menu" | grep -F "'gnulinux-$1-advanced-" | sed -n "1s/'//gp") ||
        die "$menu has no entry for $1"
    submenu=gnulinux-advanced-${entry#"gnulinux-$1-advanced-"}
    ! grep -qF "'$submenu'" "$menu" || entry="$submenu>$entry"
    echo "$entry"
}

has_pinned_default() {
    local saved
    [[ -e $settings ]] && grep -qF "set default=\"\${saved_entry}\"" "$menu" &&
        saved=$(grub-editenv - list | sed -n 's/^saved_entry=//p') &&
        grep -qF "'${saved##*>}'" "$menu"
}

# Left to itself, GRUB boots the highest version, whether or not that has ever worked.
pin_default() {
    local entry
    entry=$(entry_of "$1")
    grub-set-default "$entry"
    if ! has_pinned_default; then
        mkdir -p "${settings%/*}"
        printf '%s\n' "# Mayfly's rollouts choose the default kernel, with grub-set-default." \
            GRUB_DEFAULT=saved GRUB_SAVEDEFAULT=false >"$settings"
        update-grub
        has_pinned_default || die "another of GRUB's settings overrides $settings"
    fi
    sync
}

# Given the file, apt would download its mirror's copy, and not use the one that has been checked.
install_package() {
    local name release needs
    name=$(dpkg-deb --field "$package" Package)
    release=$(dpkg-deb --field "$package" Version)
    # A rollback must not rewrite the files of the kernel that works.
    [[ $(dpkg-query --show --showformat='${db:Status-Status} ${Version}' "$name" 2>&1) != "installed $release" ]] ||
        return 0
    needs=$(dpkg-deb --field "$package" Pre-Depends Depends | sed 's/^[^ ]* //' | paste -sd,)
    export DEBIAN_FRONTEND=noninteractive
    # This also waits for any other use of apt to end.
    apt-get -qq -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=false --no-install-recommends --no-remove \
        satisfy "${needs:-dpkg}"
    dpkg --install "$package"
}

# With no install behind it, the host boots as it always has.
[[ $action != confirm || -e $settings ]] || exit 0

for tool in apt-get update-grub grub-editenv grub-reboot grub-set-default reboot; do
    type -P "$tool" >/dev/null || die "this host has no $tool; give its worker a --host-kernel-step"
done
[[ -f $menu ]] || die "this host has no $menu; give its worker a --host-kernel-step"

case $action in
install)
    # There, GRUB can't cross out a one-time choice, and would boot a broken kernel for ever.
    volume=$(grub-probe --target=abstraction "$menu" && grub-probe --target=fs "$menu")
    ! grep -qE 'lvm|diskfilter|zfs|btrfs' <<<"$volume" ||
        die "GRUB can't write to /boot on LVM, RAID, btrfs or ZFS; give its worker a --host-kernel-step"
    has_pinned_default || pin_default "$(uname -r)"
    [[ -z $package ]] || install_package
    # A kernel that failed halfway has its image in /boot, and perhaps no initramfs.
    states=$(dpkg-query --show --showformat='${db:Status-Status}\n' \
        "linux-image-$version" "linux-image-$version-unsigned" 2>/dev/null) || true
    ! grep -qE '^(half-|unpacked)' <<<"$states" ||
        die "linux-image-$version is only partly installed; run dpkg --configure --pending"
    entry=$(entry_of "$version")
    grub-reboot "$entry"
    sync
    reboot || {
        grub-editenv - unset next_entry
        die "the host refused to reboot"
    }
    ;;
confirm) pin_default "$version" ;;
*) die "usage: debian.sh install VERSION [PACKAGE] | confirm VERSION" ;;
esac
