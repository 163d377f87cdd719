# shellcheck shell=bash disable=SC2034,SC2154 # It shares its variables with mayfly-tend.
# Secrets in AWS's Parameter Store. No value is ever an argument, which any user could read.

tools=(ca-certificates curl awscli jq)

get() {
    local from=(--region "$aws_region" --name "$path/$1")
    case $1 in
    admin-key) from=(--region "$home_aws_region" --name "$home_path/admin-key") ;;
    region-token) from=(--region "$home_aws_region" --name "$home_path/region-token/$region") ;;
    esac
    aws ssm get-parameter "${from[@]}" --with-decryption --query Parameter.Value --output text
}

# Usage: put NAME VALUE --overwrite|--no-overwrite
put() {
    printf %s "$2" >"$scratch/value"
    aws ssm put-parameter --region "$aws_region" --name "$path/$1" --type SecureString \
        --value "file://$scratch/value" "$3" >/dev/null
}

# Usage: put_once NAME VALUE
# Succeeds if NAME has this value, from now or from a call whose answer was lost.
put_once() {
    put "$1" "$2" --no-overwrite || [[ $(get "$1") == "$2" ]]
}

# Only one scheduler can ever create `founded`. Its claim is on the data volume until it has
# founded, so a crash loses nothing, and an emptied volume has no right to found again.
may_found() {
    if [[ ! -s $data/claim ]]; then
        cat /proc/sys/kernel/random/uuid >"$data/claim" && sync "$data/claim" "$data" || return
    fi
    put_once founded "$(<"$data/claim")"
}

awaits_home() {
    [[ -e $data/claim ]] && may_found
}

# Points `mayfly` at this scheduler, and sets `nodes`. No key works in a region that is not admitted.
settle() {
    local key=/etc/mayfly/host/admin-key
    if [[ -e $data/claim && -e $data/admin.key ]]; then
        put_once admin-key "$(<"$data/admin.key")" || stop "can't store the first API key in $path/admin-key"
    fi
    # The copy serves while the home is out of reach.
    fetch admin-key "$key" root || [[ -f $key ]] || stop "waiting for admin-key"
    # The certificate names the domain, which otherwise leads to the load balancer.
    grep -qxF "127.0.0.1 $domain" /etc/hosts || echo "127.0.0.1 $domain" >>/etc/hosts
    MAYFLY_API_KEY=$(<"$key")
    export MAYFLY_URL=https://$domain:7070 MAYFLY_CA=$tls MAYFLY_API_KEY
    nodes=$(mayfly node list --json) || stop "waiting for $unit to accept admin-key; see: journalctl -u $unit"
    rm -f "$data/claim"
}

# Usage: offer NAME COMMAND...
offer() {
    local value
    value=$(mayfly "${@:2}")
    put "$1" "$value" --overwrite
}

# The leader keeps a token for workers. A scheduler's or a region's is as good as an admin key, so
# those are made only while one is missing.
publish() {
    local plan name
    name=$(jq --raw-output '.[] | select(.state == "leader") | .name' <<<"$nodes")
    grep -qxF "name = \"$name\"" /etc/mayfly/host/first.toml || return 0
    offer worker-token node token
    plan=$(get plan)
    if (($(jq 'map(select(.role == "scheduler")) | length' <<<"$nodes") < $(jq .schedulers <<<"$plan"))); then
        offer scheduler-token node token --scheduler
    fi
    mayfly region list --json | jq --raw-output --argjson plan "$plan" '$plan.regions - map(.name) | .[]' >"$scratch/missing"
    for name in $(<"$scratch/missing"); do
        offer "region-token/$name" region token "$name"
    done
}
