# shellcheck shell=bash disable=SC2154 # ops/metal sets the machine's options, $work and $stage.
# ops/metal --host: an emulated Debian 12 that lasts. Its kernel is installed only inside the emulator.

# Usage: build_debian KERNEL.deb FOLDER
# Leaves the disk in FOLDER, and GRUB's core, which QEMU loads in place of a boot sector.
build_debian() {
    local tree=$work/debian packages=e2fsprogs,grub-pc-bin,grub2-common,iproute2,kmod,linux-base
    say "installing Debian for the emulated host (a few minutes, once)"
    apt-config dump Acquire::{http,https,Check-Date,Check-Valid-Until} >"$work/apt.conf"
    # In namespaces of its own, it leaves no mount behind.
    unshare --mount --pid --mount-proc --kill-child \
        mmdebstrap --quiet --mode=root --variant=apt --include="$packages,systemd-sysv,tiny-initramfs" \
        --aptopt="$work/apt.conf" --dpkgopt='path-exclude=/usr/share/doc/*' bookworm "$tree" \
        "deb http://deb.debian.org/debian bookworm main" \
        "deb http://deb.debian.org/debian-security bookworm-security main" || die "mmdebstrap failed"
    rm -f "$tree"/etc/{resolv.conf,apt/{sources.list,apt.conf.d/99mmdebstrap}}
    rm -f "$tree"/etc/systemd/system/{timers,getty,multi-user}.target.wants/*
    # A kernel's package depends on some maker of an initramfs, but this machine needs none.
    rm "$tree/etc/kernel/postinst.d/tiny-initramfs"
    echo metal >"$tree/etc/hostname"
    echo '/dev/nvme0n1 / ext4 noinit_itable 0 0' >"$tree/etc/fstab"
    printf '%s\n' GRUB_TIMEOUT=0 GRUB_TERMINAL=console "GRUB_CMDLINE_LINUX='$kernel_options'" \
        >"$tree/etc/default/grub"

    mkdir -p "$tree"/{boot/grub,metal/files,root/.cache/mayfly}
    ln -s /metal/files/root/.cache/mayfly/{kernels,templates} "$tree/root/.cache/mayfly/"
    cp "$1" "$tree/metal/kernel.deb"
    cp "$checkout/ops/metal.d/first-boot" "$tree/metal/"
    cp "$checkout/ops/metal.d/metal.service" "$tree/etc/systemd/system/"
    ln -s ../metal.service "$tree/etc/systemd/system/multi-user.target.wants/"
    cp -R "$tree/usr/lib/grub/i386-pc" "$tree/boot/grub/"
    chroot "$tree" grub-mkimage --format i386-pc --prefix '(hd0)/boot/grub' biosdisk ext2 >"$2/grub"
    make_disk "$tree" "$2/disk" -J size=32

    timeout 20m "${machine[@]}" -m 1G -no-reboot -serial "file:$work/console" -kernel "$kernel/vmlinuz" \
        -append "$direct_boot init=/metal/first-boot $kernel_options" \
        "${root_drive[@]}" "file=${2//,/,,}/disk,$as_root_drive" || true
    grep -q '^installed' "$work/console" || die "the kernel did not install: $(tail -n 30 "$work/console")"
}

# Usage: new_host FOLDER KERNEL.deb
new_host() {
    local all=$cache/metal recipe lock
    [[ ! -e $1/disk ]] || die "$1 already holds a host"
    recipe=$(cat -- "$2" "$checkout"/ops/metal.d/{host.sh,first-boot,metal.service} - <<<"$kernel_options" | sha256sum)
    mkdir -p -- "$all" "$1"
    exec </dev/null >&2 {lock}<"$all"
    flock "$lock"
    if [[ ! -d $all/${recipe::16} ]]; then
        rm -rf "${all:?}"/*
        mkdir "$all/draft"
        build_debian "$2" "$all/draft"
        mv "$all/draft" "$all/${recipe::16}"
    fi
    cp --sparse=always -- "$all/${recipe::16}"/{grub,disk} "$1/"
}

# Usage: run_host FOLDER
run_host() {
    local folder tap files
    [[ -e $1/disk ]] || die "$1 holds no host; make one with ops/metal --new-host"
    folder=$(realpath -- "$1")
    tap=${folder##*/}
    [[ $(ip -oneline -details link show dev "$tap" 2>&1) == *' tun type tap '* ]] ||
        die "there is no tap called $tap; make it with: ip tuntap add $tap mode tap"

    # These are on a disk that is made anew at each start, so that the host runs the latest build.
    mkdir -p "$stage"/usr/{lib,local/bin}
    stage_cache "$kernel" "$cache/templates/base"
    install -t "$stage/usr/local/bin" "${programs[@]}"
    printf '%s\n' "${environment[@]}" >"$stage/environment"
    make_disk "$stage" "$work/files" -O ^has_journal
    exec {files}<"$work/files"
    remove_work
    trap - EXIT

    cd "$folder" || exit
    exec setpriv --pdeathsig KILL "${machine[@]}" -m 3G -M graphics=off -kernel grub \
        "${root_drive[@]}" "file=disk,$as_root_drive" \
        -drive "file=/dev/fd/$files,format=raw,readonly=on,if=virtio" \
        -netdev "tap,id=net,ifname=$tap,script=no,downscript=no" -device virtio-net-pci,netdev=net,romfile= \
        -chardev file,id=console,path=console,append=on -serial chardev:console \
        -chardev stdio,id=shell -device virtio-serial-pci,max_ports=2 -device virtserialport,chardev=shell
}
