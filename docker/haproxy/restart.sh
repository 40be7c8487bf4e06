#!/usr/bin/env bash
# Restarts one Keel server behind haproxy.cfg without failing a file request. Needs socat.
#   restart.sh keel1 ssh gpu1 docker restart keel
set -euo pipefail

exit_with_error() {
    echo "restart.sh: $1" >&2
    exit 1
}

send_haproxy_command() {
    socat - "UNIX-CONNECT:${PROXY_SOCKET:-/run/haproxy/admin.sock}" <<<"$1"
}

# Prints one line per server: its name, its number of active file requests, and its status.
list_servers() {
    send_haproxy_command "show stat files 4 -1" | awk -F, '$1 == "files" { print $2, $5, $18 }'
}

# Waits until the server's request count and status, as list_servers prints them, match a pattern.
wait_for_server() {
    local pattern=$1 description=$2
    local deadline=$((SECONDS + ${RESTART_SECONDS:-3600}))
    until grep -qx "$server_name $pattern" <<<"$(list_servers)"; do
        ((SECONDS < deadline)) ||
            exit_with_error "timed out waiting for $server_name to $description; it is left drained"
        sleep 0.2
    done
}

set_server_state() {
    local error_message
    error_message=$(send_haproxy_command "set server files/$server_name $1")
    [[ -z $error_message ]] || exit_with_error "$server_name: $error_message"
}

(($# > 1)) || exit_with_error "usage: restart.sh SERVER_NAME RESTART_COMMAND..."
server_name=$1
shift

servers=$(list_servers)
healthy_peers=$(awk -v name="$server_name" '$1 != name && $3 == "UP"' <<<"$servers")
[[ -n $healthy_peers ]] ||
    exit_with_error "no other Keel is up to take the requests of $server_name"

set_server_state "state drain"
wait_for_server "0 .*" "finish its files"
"$@" || exit_with_error "the command failed; $server_name is left drained"
set_server_state "health down"  # discard the health check results of the old process
wait_for_server ".* DRAIN" "become healthy"
set_server_state "state ready"
