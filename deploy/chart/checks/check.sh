#!/bin/sh
# What the pods of `helm test` run. The arguments are checks, each one's words joined by spaces.
# The image need not have links to busybox's programs. Kubernetes would make one dollar sign of two.
set -u

# kube-proxy, or the server's attaching to this pod, may be a moment behind.
attempts=8
nameserver=$(busybox sed -n 's/^nameserver[[:space:]]*//p' /etc/resolv.conf | busybox head -n 1)

# Takes a name, and perhaps a server. nslookup's exit code would be 0 for a name without addresses.
resolves() {
    success="$1 resolves at ${2:-$nameserver}."
    reply=$(busybox nslookup "$@" 2>&1)
    failure="$1 does not resolve at ${2:-$nameserver}: $reply"
    case $reply in *Name:*) return 0 ;; esac
    return 1
}

packets_sent() {
    # shellcheck disable=SC2016 # These fields are awk's.
    busybox awk '{ sub(/:/, " ") } NR > 2 && $1 != "lo" { sum += $11 } END { print sum + 0 }' /proc/net/dev
}

cache_failure() {
    failure="$1 See \`kubectl sidecar-dns status --node $NODE_NAME\`."
    case ",$2," in
    ,, | *",$nameserver,"*) ;;
    *) failure="$1 Pods ask $nameserver, but the cache is for $2." ;;
    esac
}

# Takes a name, and the addresses that the cache is for. The kernel turns a repeated query into its reply before the
# interface counts it. So only the cache can answer while this pod's count stands still, whatever other pods do.
repeat_stays_in_pod() {
    resolves "$1" || return
    before=$(packets_sent)
    resolves "$1" || return
    success="A repeated lookup at $nameserver was answered, and no packet left the pod."
    cache_failure "The cache did not answer a repeated lookup: its query left the pod." "${2:-}"
    [ "$(packets_sent)" = "$before" ]
}

forecast() {
    case $NODE_IP in *:*) host="[$NODE_IP]" ;; *) host=$NODE_IP ;; esac
    metrics=$(busybox timeout 5 busybox wget -q -O - "http://$host:$1/metrics" 2>&1) || {
        failure="Cannot read the metrics at $host:$1: $metrics"
        return 1
    }
    # A pod that has no label of its own counts for _unknown or _other.
    # shellcheck disable=SC2016 # These fields are awk's.
    saved=$(echo "$metrics" | busybox awk -v label="client_namespace=\"$NAMESPACE\"" '
        /^sidecar_dns_namespace_avoidable_queries_total/ && (index($1, label) || /client_namespace="_/) { sum += $2 } END { printf "%.0f\n", sum }')
}

# Takes a name, the metrics' port, and the addresses that the cache is for.
repeat_is_forecast() {
    resolves "$1" && forecast "$2" || return
    saved_before=$saved before=$(packets_sent)
    resolves "$1" || return
    if [ "$(packets_sent)" = "$before" ]; then
        failure="The cache answered a repeated lookup, though it is only to observe."
        return 1
    fi
    busybox sleep 1
    forecast "$2" || return
    success="A repeated lookup went on to $nameserver, and was counted as one that the cache would save."
    cache_failure "A repeated lookup was not counted as one that the cache would save." "${3:-}"
    [ "$saved" -gt "$saved_before" ]
}

byte() {
    busybox printf "\\$(busybox printf %o "$1")"
}

# A query for TXT as it goes over TCP, which nslookup cannot send.
tcp_query() {
    size=$((${#1} + 18))
    byte $((size / 256)) && byte $((size % 256))
    busybox printf '\0\1\1\0\0\1\0\0\0\0\0\0'
    for label in $(echo "$1" | busybox tr . ' '); do
        byte ${#label} && busybox printf %s "$label"
    done
    busybox printf '\0\0\20\0\1'
}

# Takes the zone, and perhaps a server. Only the stub has the names below stub-check, and no node cache takes TCP.
# Each attempt has a new name, since a denial may be cached.
forwards_to_stub() {
    server=${2:-$nameserver}
    success="$server forwards $1 to the stub."
    failure="$server does not forward $1 to the stub. Give it the block that \`helm get notes\` shows, and wait for it to reload."
    tcp_query "t$(busybox date +%s).stub-check.$1" | busybox timeout 3 busybox nc "$server" 53 |
        busybox tr -cd '[:lower:]\013-' | busybox grep -q "$(byte 11)sidecar-dns"
}

success='' failure=''
for check; do
    attempt=1
    # shellcheck disable=SC2086 # A check's words are its arguments.
    until set -- $check && "$@"; do
        if [ "$attempt" -ge "$attempts" ]; then
            echo "FAILED: $failure" | busybox tee /dev/termination-log
            exit 1
        fi
        attempt=$((attempt + 1))
        busybox sleep 1
    done
    echo "ok: $success"
done
