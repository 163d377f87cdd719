# shellcheck shell=bash disable=SC2154 # ops/metal sets $stage.
# Gathers the emulated host's files in the folder $stage, which becomes its root.

# Copies a file or folder to the path it has here. Links on the way to it still lead there.
bring() {
    local real named
    real=$(realpath -- "$1")
    named=$(realpath --no-symlinks -- "$1")
    if [[ -d $real ]]; then
        # Cargo marks target/ as a cache. It is gigabytes, and comes along only in the parts named.
        tar -C / -c --exclude-caches-under --ignore-failed-read --warning=none -- "${real#/}" |
            tar -C "$stage" -x --no-same-owner --skip-old-files
    elif [[ ! -e $stage$real ]]; then
        mkdir -p "$stage${real%/*}"
        cp --preserve=mode,timestamps -- "$real" "$stage$real"
    fi
    if [[ ! -e $stage$named && ! -L $stage$named ]]; then
        mkdir -p "$stage${named%/*}"
        ln -s "$real" "$stage$named"
    fi
}

bring_libraries_of() {
    local library
    # ldd fails on scripts and static programs, which need no libraries.
    for library in $(ldd "$@" 2>/dev/null | grep -oE '/[^ ]+ \(0x' | cut -d' ' -f1 | sort -u); do
        [[ -e $stage$library ]] || bring "$library"
    done
}

# Enough for init to mount the base template, which supplies the rest of /usr and /etc.
stage_system() {
    local name tool tools=()
    mkdir -p "$stage"/{dev,etc,metal,proc,root,run,sys,var/{lib,log}} "$stage"/usr/{bin,lib,lib64,local/bin,sbin}
    mkdir -m 1777 "$stage"/{tmp,var/tmp}
    mkdir -p "$stage$(pwd -P)"
    for name in bin lib lib64 sbin; do
        ln -s "usr/$name" "$stage/$name"
    done
    for name in bash ip mount modprobe mkfs.ext4; do
        tool=$(PATH=/usr/sbin:/usr/bin type -P "$name") || die "$name is missing from /usr/bin and /usr/sbin"
        bring "$tool"
        tools+=("$tool")
    done
    bring_libraries_of "${tools[@]}"
    bring /etc/mke2fs.conf
    cp "$checkout"/ops/metal.d/{init,relay.py} "$stage/metal/"
    mkdir "$stage"/metal/{base,{etc,usr}-{upper,work}}
}

stage_checkout() {
    mkdir -p "$stage$checkout"
    git -C "$checkout" ls-files -z |
        tar -C "$checkout" -c --ignore-failed-read --warning=none --null --files-from - |
        tar -C "$stage$checkout" -x --no-same-owner
}

# Whether a path means this machine's file. `cat /proc/cpuinfo` and `ls /tmp` mean the emulated host's.
means_our_file() {
    [[ -r $1 ]] || return 1
    case $(realpath --no-symlinks -- "$1") in /dev/* | /proc/* | /sys/*) return 1 ;; esac
    [[ ! -f $1 ]] || return 0
    [[ -d $1 ]] || return 1
    case $(realpath -- "$1") in
    "$checkout" | "$checkout"/* | /var/tmp/*) return 0 ;;
    "$HOME" | "$cache" | /etc/* | /run/* | /usr/* | /var/*) return 1 ;;
    /*/*) return 0 ;;
    *) return 1 ;;
    esac
}

# A name may be a whole argument, or part of one as in `--copy=SRC:DST` and `sh -c './script <input'`.
stage_named_files() {
    local word words=() program
    IFS=$' \t\n=:,;&|<>()"\'' read -rd '' -a words <<<"$*" || true
    if program=$(type -P -- "$1"); then
        words+=("$program")
    fi
    for word in "$@" "${words[@]}"; do
        means_our_file "$word" || continue
        bring "$word"
        [[ -d $word || ! -x $word ]] || bring_libraries_of "$(realpath -- "$word")"
    done
}

stage_programs() {
    install -t "$stage/usr/local/bin" "$@"
    bring_libraries_of "$@"
}

# Usage: stage_cache KERNEL_FOLDER TEMPLATE_FOLDER
stage_cache() {
    local to=$stage/root/.cache/mayfly
    mkdir -p "$to"/{kernels,templates}
    cp -R --preserve=mode,timestamps "$1" "$to/kernels/"
    cp -R --preserve=mode,timestamps "$2" "$to/templates/"
    ln -s "${1##*/}" "$to/kernels/default"
    ln -s ../../root/.cache/mayfly/kernels/default/lib/modules "$stage/usr/lib/modules"
}

# Usage: make_disk FOLDER DISK [MKFS_OPTION...]
make_disk() {
    # Inside a user namespace, the caller's files are recorded as root's.
    local as_root=()
    ((EUID == 0)) || as_root=(unshare --map-root-user)
    truncate --size 64G "$2"
    "${as_root[@]}" mkfs.ext4 -q -O ^resize_inode,sparse_super2 -m 0 -N 262144 \
        -E nodiscard,num_backup_sb=0 "${@:3}" -d "$1" "$2" >&2
}
