# shellcheck shell=bash disable=SC2034 # The variables are for the scripts that source this one.
# Where the checkout and its build are.
# shellcheck source=ops/lib/host.sh
source "$(dirname "${BASH_SOURCE[0]}")/host.sh"

checkout=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
release_dir=$(cd "$checkout" && realpath -m "${CARGO_TARGET_DIR:-target}/release")
PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
# Or root would use the Debian package's cache, where that is installed.
export MAYFLY_CACHE=$cache

# Leaves the caller's folder, stdin and stdout alone: they belong to the user's command.
build_release() {
    (cd "$checkout" && cargo build --release --locked --target-dir "${release_dir%/*}") </dev/null >&2
}
