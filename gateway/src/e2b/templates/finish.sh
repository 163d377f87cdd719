# shellcheck shell=sh
# The SDKs run every command in bash, which E2B would install.
if [ ! -e /bin/bash ]; then
    echo 'the image has no bash, so /bin/bash will run /bin/sh'
    printf '%s\n' '#!/bin/sh' 'exec /bin/sh "$@"' >/bin/bash
    chmod 755 /bin/bash
fi

# Lets `user` keep its home and install programs, whatever root's steps have left there.
# Each file that is touched is copied into the layer, so this touches as few as it can.
command -v find >/dev/null || exit 0
[ ! -d /home/user ] || find /home/user ! -user user -exec chown -h user: {} +
[ ! -d /usr/local ] || find /usr/local -type d ! -perm -777 -exec chmod a+rwx {} +
