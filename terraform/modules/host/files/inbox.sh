# shellcheck shell=bash disable=SC2034 # mayfly-tend uses these.
# Secrets that an operator copies to the host.

tools=(ca-certificates curl)
inbox=/etc/mayfly/inbox
install --directory --mode 700 "$inbox"

get() {
    [[ -f $inbox/$1 ]] && cat "$inbox/$1"
}

# The word comes apart from the user data, so a host that is installed afresh founds nothing.
may_found() {
    [[ -e $inbox/found ]]
}

awaits_home() {
    [[ -e $inbox/region-token ]]
}

settle() {
    rm -f "$inbox"/{found,scheduler-token}
}

# Tokens are the operator's to make.
publish() {
    :
}
