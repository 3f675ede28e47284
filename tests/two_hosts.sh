#!/usr/bin/env bash
# two_hosts.sh COMMAND...: runs COMMAND on the host n1, where `$ON_N2 COMMAND...` runs one on n2.
#
# The hosts are new namespaces, joined by a veth pair and to nothing else. Each has the hosts file that
# Debian installs, in which its own name is 127.0.1.1, and also a network that the other cannot reach.
set -eu
if [[ $1 != --inside ]]; then
  exec unshare --net --uts --mount "$0" --inside "$@"
fi
shift
unset GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME

files=$(mktemp -d)
unshare --net --uts --mount sleep infinity </dev/null >/dev/null 2>&1 &
n2=$!
trap 'kill "$n2"; rm -r "$files"' EXIT
until [[ $(cat "/proc/$n2/comm") == sleep ]]; do sleep 0.01; done
export ON_N2="nsenter --target $n2 --net --uts --mount --wd=$PWD"

# set_up OWN_NUMBER OTHER_NUMBER [PREFIX...]
set_up() {
  local own=$1 other=$2
  shift 2
  printf '127.0.0.1 localhost\n127.0.1.1 n%s\n192.0.2.%s n%s\n' "$own" "$other" "$other" >"$files/hosts$own"
  "$@" mount --bind "$files/hosts$own" /etc/hosts
  "$@" hostname "n$own"
  "$@" ip link add name apart0 type veth peer name apart1
  "$@" ip address add "198.51.100.$own/32" dev apart0
  "$@" ip address add "192.0.2.$own/24" dev "wire$own"
  for interface in lo apart0 apart1 "wire$own"; do "$@" ip link set dev "$interface" up; done
}
ip link add name wire1 type veth peer name wire2 netns "$n2"
set_up 1 2
set_up 2 1 $ON_N2
"$@"
