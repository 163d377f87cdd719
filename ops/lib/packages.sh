# shellcheck shell=bash disable=SC2034 # The lists are for the scripts that source this one.
# The Debian packages that running VMs takes, and how they are installed. Source host.sh first.

# Each need is a program or a file, then the package that holds it.
host_needs=(
    curl:curl /etc/ssl/certs/ca-certificates.crt:ca-certificates mkfs.ext4:e2fsprogs
    /usr/share/keyrings/debian-archive-keyring.gpg:debian-archive-keyring depmod:kmod xz:xz-utils
    mmdebstrap:mmdebstrap mkfs.erofs:erofs-utils mount:mount
)
((EUID == 0)) || host_needs+=(newuidmap:uidmap)
emulator_need=qemu-system-x86_64:qemu-system-x86

as_root=()
((EUID == 0)) || as_root=(sudo)
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300)

# A broken third-party source must not stop an install from Debian's own.
update_package_lists() {
    "${apt[@]}" update || say "some package lists did not update; going on with the rest"
}

# Usage: install_packages NEED...
install_packages() {
    local need missing=()
    for need in "$@"; do
        case $need in
        /*) [[ -e ${need%:*} ]] ;;
        *) have "${need%:*}" ;;
        esac || missing+=("${need#*:}")
    done
    ((${#missing[@]})) || return 0

    have apt-get || die "this is not Debian; install your system's equivalents of: ${missing[*]}"
    ((EUID == 0)) || have sudo || die "sudo is missing; as root, run: apt-get install sudo ${missing[*]}"
    say "installing ${missing[*]}"
    update_package_lists
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" || die "could not install ${missing[*]}"
}
