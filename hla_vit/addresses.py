"""The address at which other nodes reach this one.

A node's own name does not tell: Debian and Ubuntu give it 127.0.1.1. Its route to another node does.
Run as a module with a host's name, this prints the address, for search.sbatch.
"""

import ipaddress
import socket
import sys

import psutil

from hla_vit.errors import UserError


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def resolve(host: str) -> str:
    """IPv4 where the host has both kinds."""
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"{socket.gethostname()} cannot resolve the name '{host}' ({error}). Give its IP address instead."
        ) from error
    return str(min(entries, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def address_towards(host: str) -> str:
    """This node's end of the route to `host`. No packet is sent."""
    destination = resolve(host)
    if is_loopback(destination):
        return destination
    with socket.socket(socket.AF_INET6 if ":" in destination else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((destination, 1))
        except OSError as error:
            raise UserError(
                f"{socket.gethostname()} has no route to {host} ({error.strerror}). Give an address of that "
                "node on a network that all nodes share."
            ) from error
        return probe.getsockname()[0]


def interface_of(address: str) -> str | None:
    """The name of the network interface that has `address`, if this node has it."""
    if is_loopback(address):
        address = "127.0.0.1"
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


if __name__ == "__main__":
    try:
        print(address_towards(sys.argv[1]))
    except UserError as failure:
        sys.exit(f"error: {failure}")
