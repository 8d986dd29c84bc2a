"""This machine's network interfaces."""

import socket

import psutil

from manylora.errors import ManyLoraError, show, some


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
