"""This machine's network interfaces, and listeners on them."""

import socket

import psutil

from manylora.errors import ManyLoraError, show, some

Address = tuple[str, int]


def listen(host: str) -> socket.socket:
    """Returns a listener on a free port."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024)


def address_of(interface: str) -> str:
    addresses = {
        name: found[0]
        for name, entries in psutil.net_if_addrs().items()
        if (found := [entry.address for entry in entries if entry.family == socket.AF_INET])
    }
    if interface not in addresses:
        raise ManyLoraError(
            f"network_interface is {show(interface)}, but those with an IPv4 address on {socket.gethostname()} are "
            f"{some(addresses, 20)}"
        )
    return addresses[interface]
