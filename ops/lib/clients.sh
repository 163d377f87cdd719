# shellcheck shell=bash disable=SC2154 # env.sh sets $cache and $checkout.
# The clients that the tests drive, and the linters, each pinned and in a folder of its own.

clients=$cache/clients
client_lists=$checkout/cli/tests/fleet/clients
interpreter=$checkout/cli/src/e2b/interpreter
node_version=22.22.3

# Usage: provide NAME INSTALLER LIST...
# Calls INSTALLER with an empty folder and the lists, unless it has done so for the same lists.
provide() {
    local folder=$clients/$1 stamp
    stamp=$(cat "${@:3}" | sha256sum)
    [[ ! -f $folder/.installed || $(<"$folder/.installed") != "$stamp" ]] || return 0
    say "installing $folder"
    rm -rf "$folder"
    mkdir -p "$folder"
    "$2" "$folder" "${@:3}"
    echo "$stamp" >"$folder/.installed"
}

# Debian's Python, since that is also the one in ops/metal.
make_venv() {
    local lists=("${@:2}")
    /usr/bin/python3 -m venv "$1"
    "$1/bin/pip" install --quiet "${lists[@]/#/--requirement=}"
    ln -s "$1"/lib/python3*/site-packages "$1/packages"
}

download_guest_wheels() {
    "$clients/newest/bin/pip" download --quiet --no-deps --only-binary :all: --python-version 3.11.2 \
        --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --dest "$1" --requirement "$2"
}

install_node() {
    rmdir "$1"
    micromamba create --quiet --yes --prefix "$1" --channel conda-forge "nodejs=$node_version"
}

install_js_packages() {
    cp -t "$1" "${@:2}"
    PATH=$clients/node/bin:$PATH npm ci --silent --ignore-scripts --no-audit --prefix "$1"
}

install_clients() {
    provide newest make_venv "$client_lists/requirements/newest.txt"
    provide oldest make_venv "$client_lists/requirements/oldest.txt"
    provide lint make_venv "$client_lists/requirements/lint.txt" "$interpreter/requirements.txt"
    provide python make_venv "$checkout/python/requirements-dev.txt"
    provide wheels download_guest_wheels "$interpreter/requirements.txt"
    # Debian's Node is too old for the JS SDK. Without a newer one, its tests say that they were skipped.
    ! have micromamba || provide node install_node <(echo "$node_version")
    [[ ! -x $clients/node/bin/node ]] || provide js install_js_packages "$client_lists"/js/package{,-lock}.json
}
