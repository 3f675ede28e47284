#!/usr/bin/env bash
# loopback.sh COMMAND...: runs COMMAND where no packet can leave this machine. Needs root and iproute2.
set -eu

export RAY_USAGE_STATS_ENABLED=0
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 # Otherwise Ray probes the route to a public address.
export GLOO_SOCKET_IFNAME=lo
export HF_HUB_OFFLINE=1
export HF_HOME="${HF_HOME:-$HOME/.cache/huggingface}" # Models that were fetched before stay available.

# Ray skips its look-ups of cloud metadata when this file is in its home.
private_home=$(mktemp -d)
trap 'rm -r "$private_home"' EXIT
printf '{}\n' >"$private_home/ray_bootstrap_config.yaml"

# With 127.0.0.1 as the only address, glibc would conclude that there is no IPv4 and resolve nothing.
inside='
  ip link set dev lo up || exit
  ip address add 127.0.0.2/8 dev lo || exit
  exec "$0" "$@"
'
env HOME="$private_home" unshare --net sh -c "$inside" "$@"
