#!/bin/bash
# Usage: fetch-kernel.sh OUT
#
# Downloads Debian 12's newest 6.12 cloud kernel into the empty folder OUT, without installing it:
#   package.deb, version   the package, and its kernel's name as `uname -r` prints it
set -euo pipefail
shopt -s inherit_errexit
umask 022
export PATH=$PATH:/usr/sbin:/sbin LC_ALL=C
exec </dev/null >&2

meta_package=linux-image-6.12-cloud-amd64
keyring=/usr/share/keyrings/debian-archive-keyring.gpg

die() {
    echo "mayfly: cannot fetch the guest kernel: $*"
    exit 1
}

for tool in apt-get apt-cache apt-config dpkg-deb depmod modprobe xz; do
    command -v "$tool" >/dev/null || die "$tool is missing; run: mayfly setup"
done
[[ -r $keyring ]] || die "debian-archive-keyring is missing; run: mayfly setup"

cd -- "${1:?usage: fetch-kernel.sh OUT}"
out=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Of the host's apt settings, only those on how to reach a mirror apply: no sources, pins or hooks.
mkdir -p etc/apt/{apt.conf.d,preferences.d,sources.list.d} var/lib/apt/lists var/cache/apt
apt-config dump Acquire::{http,https,Check-Date,Check-Valid-Until} >apt.conf
cat >>apt.conf <<CONF
Dir "$work";
Dir::State::status "/dev/null";
APT::Architecture "amd64";
APT::Architectures "amd64";
APT::Sandbox::User "root";
Acquire::Languages "none";
Acquire::Retries "3";
CONF
cat >etc/apt/sources.list <<SOURCES
deb [signed-by=$keyring] http://deb.debian.org/debian bookworm main
deb [signed-by=$keyring] http://deb.debian.org/debian-security bookworm-security main
SOURCES
export APT_CONFIG=$work/apt.conf

echo "mayfly: looking up Debian's newest 6.12 cloud kernel"
apt-get -qq --error-on=any update || die "Debian's package lists did not download"
package=$(apt-cache depends "$meta_package" | sed -n 's/^ *Depends: \(linux-image-6\.12\..*\)/\1/p')
[[ $package ]] || die "Debian offers no $meta_package"
version=${package#linux-image-}

echo "mayfly: downloading $package"
apt-get -qq download "$package" || die "$package did not download"
mv ./*.deb "$out/package.deb"
echo "$version" >"$out/version"
