# shellcheck shell=bash disable=SC2154 # The test sets $here, $rendered and $scratch.
# Hosts on one bridge, each with its own network, processes, and copy-on-write system folders.

declare -A holders inits

on() {
    nsenter --target "${inits[$1]}" --net --mount --pid --uts env --ignore-environment \
        PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin CLOUD="$scratch/cloud" POLICY="$rendered/$1.policy" \
        LIFELINE="$scratch/lifeline" MAYFLY_CACHE=/var/cache/mayfly MAYFLY_WORKER_DIR="$scratch/worker" \
        MAYFLY_WORKER_LIFELINE=true MAYFLY_WORKER_EMULATE=true MAYFLY_WORKER_POOL=0 "${@:2}"
}

# Usage: overlay HOST LOWER TARGET
overlay() {
    local layer
    layer=$(mktemp -d -p "$scratch")
    install -d "$layer"/{upper,work}
    on "$1" mount --mkdir -t overlay overlay -o "lowerdir=$2,upperdir=$layer/upper,workdir=$layer/work" "$3"
}

has_init() {
    inits[$1]=$(tr -d ' ' <"/proc/${holders[$1]}/task/${holders[$1]}/children")
    [[ ${inits[$1]} && $(<"/proc/${inits[$1]}/comm") == sleep ]]
}

# Usage: boot HOST ADDRESS
# A host of the same name has the same volume, and nothing else, as the last one.
boot() {
    local folder link
    unshare --net --mount --uts --pid --fork --kill-child --mount-proc sleep infinity &
    holders[$1]=$!
    disown
    eventually has_init "$1"
    link=v${inits[$1]}
    ip link add "$link" up master bridge type veth peer name eth0 netns "${inits[$1]}"
    on "$1" ip -batch - <<<"link set lo up"$'\n'"link set eth0 up"$'\n'"address add $2/8 dev eth0"
    on "$1" hostname "$1"
    for folder in /etc /usr /var; do overlay "$1" "$folder" "$folder"; done
    overlay "$1" "$cache" /var/cache/mayfly
    on "$1" mount -t tmpfs tmpfs /run
    mkdir -p "$scratch/volumes/$1"
    on "$1" mount --mkdir --bind "$scratch/volumes/$1" /var/lib/mayfly-scheduler
    on "$1" install -t /usr/local/sbin "$here"/{aws,apt-get,systemctl}

    on "$1" env PYTHONPATH="$PYTHONPATH" /usr/bin/python3 -Bc 'import sys, yaml, cloudinit.config.cc_write_files as module
module.write_files("test", yaml.safe_load(sys.stdin)["write_files"], "root:root")' <"$rendered/$1.yaml"
    # There is no bucket here, and with no keys a scheduler would ask the metadata service for some.
    on "$1" sed -i /^blob-store/d /etc/mayfly/host/first.toml
}

terminate() {
    kill -KILL "${holders[$1]}"
    eventually test ! -e "/proc/${inits[$1]}"
}

tend() {
    on "$1" mayfly-tend &>>"$scratch/$1.log"
}
