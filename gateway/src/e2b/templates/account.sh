# shellcheck shell=sh
# Usage: sh -e account.sh NAME
#
# Adds an account with a group and a home, unless the image has it. Few images have the same tools
# for that, so this edits the tables itself.
name=$1

has() { # FILE FIELD VALUE
    [ -f "$1" ] || return 1
    while IFS=: read -r first _ third _ || [ -n "$first" ]; do
        case $2 in
        name) [ "$first" != "$3" ] || return 0 ;;
        id) [ "$third" != "$3" ] || return 0 ;;
        esac
    done <"$1"
    return 1
}

append() { # FILE LINE
    lines=$(if [ -s "$1" ]; then cat "$1" && echo; fi)
    printf '%s\n' ${lines:+"$lines"} "$2" >"$1"
}

has /etc/passwd id 0 || append /etc/passwd root:x:0:0::/root:/bin/sh
has /etc/group id 0 || append /etc/group root:x:0:
mkdir -p /root
if ! has /etc/passwd name "$name"; then
    id=1000
    while has /etc/passwd id $id || has /etc/group id $id; do id=$((id + 1)); done
    shell=/bin/bash
    [ -x $shell ] || shell=/bin/sh
    append /etc/passwd "$name:x:$id:$id::/home/$name:$shell"
    has /etc/group name "$name" || append /etc/group "$name:x:$id:"
    [ ! -f /etc/shadow ] || append /etc/shadow "$name:*:::::::"
    mkdir -p "/home/$name"
    [ ! -d /etc/skel ] || cp -R /etc/skel/. "/home/$name"
    chown -R $id:$id "/home/$name"
fi
