# shellcheck shell=sh
# What E2B's programs expect of any image, once it has the account `user`.

# This also serves a sudo that a later step installs.
mkdir -p /etc/sudoers.d /code
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
chmod 777 /code

# Commands run in login shells, and the profiles of Debian and Alpine would replace the image's PATH.
if [ -f /etc/profile ] && [ ! -f /etc/profile.d/00-keep-path.sh ]; then
    profile=$(cat /etc/profile)
    printf '%s\n' "given_path=\$PATH" "$profile" >/etc/profile
    mkdir -p /etc/profile.d
    printf '%s\n' "PATH=\${given_path:-\$PATH}" 'unset given_path' >/etc/profile.d/00-keep-path.sh
fi
