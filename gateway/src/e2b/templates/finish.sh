# shellcheck shell=sh
# Lets `user` keep its home and install programs, whatever root's steps have left there.
# Each file that is touched is copied into the layer, so this touches as few as it can.
command -v find >/dev/null || exit 0
[ ! -d /home/user ] || find /home/user ! -user user -exec chown -h user: {} +
[ ! -d /usr/local ] || find /usr/local -type d ! -perm -777 -exec chmod a+rwx {} +
