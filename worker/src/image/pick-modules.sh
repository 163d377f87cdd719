#!/bin/bash
# Usage: pick-modules.sh OUT
#
# Runs in the folder of an unpacked kernel, and indexes its modules. Fills the empty folder OUT with
# NN-NAME.ko: what a guest loads to reach its disks, the host and the network, and to run Docker, in
# load order. Those that are built into the kernel are left out.
set -euo pipefail
shopt -s inherit_errexit
export PATH=$PATH:/usr/sbin:/sbin LC_ALL=C
exec </dev/null >&2
# In KiB. These bound what a compressed module can swell to.
ulimit -S -v $((2 << 20)) -f $((64 << 10))

out=${1:?usage: pick-modules.sh OUT}
modules=(virtio_mmio virtio_balloon virtio_blk erofs overlay vmw_vsock_virtio_transport virtio_net)
# The disk, and an emulated guest's line to its worker. Debian's cloud kernel has both built in.
modules+=(ext4 virtio_console)
# Docker's bridge, and what its iptables rules use.
modules+=(br_netfilter veth nft_compat nft_chain_nat xt_addrtype xt_conntrack xt_MASQUERADE xt_nat xt_tcpudp)

# The folders above may be closed to this user, and modprobe would split a name at its spaces.
here=/proc/self/cwd
version=$(<version)
[[ -e lib/modules/$version/modules.dep.bin ]] || depmod --config /dev/null --basedir $here "$version"
resolve() {
    modprobe --config /dev/null --dirname $here --set-version "$version" --show-depends --all "$@" |
        sed -n 's|^insmod .*/lib/modules/\([^ ]*\).*|\1|p'
}
# EROFS may ask the crypto API for crc32c by name, and nothing in a guest can autoload it.
needed=$(resolve crc32c_generic 2>/dev/null || true; resolve "${modules[@]}")
count=0
# modprobe puts a module after those it needs, so keeping each first mention keeps the order.
# crc32c-intel is only an optional speed-up, and it refuses to load on a CPU without SSE 4.2.
awk 'NF && !/crc32c-intel/ && !seen[$0]++' <<<"$needed" | while read -r module; do
    name=${module##*/}
    printf -v file '%s/%02d-%s' "$out" $((++count)) "${name%.xz}"
    xz --decompress --stdout --force "lib/modules/$module" >"$file"
done
chmod -R a+rX "$out"
