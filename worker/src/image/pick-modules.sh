#!/bin/bash
# Usage: pick-modules.sh KERNEL OUT
#
# Fills the empty folder OUT with NN-NAME.ko: what a guest of the unpacked kernel in the folder KERNEL
# loads to reach its disks, the host and the network, and to run Docker, in load order.
set -euo pipefail
shopt -s inherit_errexit
export PATH=$PATH:/usr/sbin:/sbin LC_ALL=C
exec </dev/null >&2

# EROFS asks the crypto API for crc32c by name, and nothing in a guest can autoload it.
modules=(crc32c_generic virtio_mmio virtio_balloon virtio_blk erofs overlay vmw_vsock_virtio_transport virtio_net)
# Docker's bridge, and what its iptables rules use.
modules+=(br_netfilter veth nft_compat nft_chain_nat xt_addrtype xt_conntrack xt_MASQUERADE xt_nat xt_tcpudp)

# modprobe would split a folder's name at spaces.
cd -- "${1:?usage: pick-modules.sh KERNEL OUT}"
needed=$(modprobe --config /dev/null --dirname /proc/self/cwd --set-version "$(<version)" --show-depends \
    --all "${modules[@]}" | sed -n 's|^insmod .*/lib/modules/\([^ ]*\).*|\1|p')
count=0
# modprobe puts a module after those it needs, so keeping each first mention keeps the order.
# crc32c-intel is only an optional speed-up, and it refuses to load on a CPU without SSE 4.2.
while read -r module; do
    name=${module##*/}
    printf -v file '%s/%02d-%s' "$2" $((++count)) "${name%.xz}"
    xz --decompress --stdout --force "lib/modules/$module" >"$file"
done < <(awk '!/crc32c-intel/ && !seen[$0]++' <<<"$needed")
chmod -R a+rX "$2"
