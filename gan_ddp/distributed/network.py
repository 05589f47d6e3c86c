"""The network interface for gloo.

Left alone, gloo listens at whatever this machine's name resolves to, which on many nodes is the loopback.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import psutil

from gan_ddp.distributed.meeting import Meeting
from gan_ddp.errors import PeerLost, UserError, first_line, suggest

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_interface(meeting: Meeting) -> None:
    """The user's, or else NCCL's, or else the one that leads to the master. All ranks call this."""
    own = _address_towards(meeting.host) if meeting.host else None
    addresses = meeting.gather("address", own)
    if own is None and (other := next(filter(None, addresses), None)):  # The master may know itself as the loopback.
        own = _address_towards(other)
    is_one_node = len(set(addresses)) == 1
    routed = [] if is_one_node else [name for name, held in _interfaces().items() if own in held]
    chosen = next(filter(_suits_nccl, [*routed, *_interfaces()]), routed[0] if routed else None)
    if chosen and meeting.size > 1 and not os.environ.get(_VARIABLE):
        os.environ[_VARIABLE] = chosen


def check_interface() -> None:
    """With a wrong name, gloo would fail on this rank and leave the others waiting."""
    for name in filter(None, os.environ.get(_VARIABLE, "").split(",")):
        if name not in _interfaces():
            raise UserError(
                f"{_VARIABLE} names '{name}', and no such interface has an address. {suggest(name, _interfaces())}"
            )


@contextmanager
def connecting(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        through = os.environ.get(_VARIABLE) or f"the address of '{socket.gethostname()}'"
        raise PeerLost(
            f"Rank {rank} cannot connect to the others through {through} ({first_line(error)}). If they are all "
            f"running, set {_VARIABLE} on each node to an interface that the others can reach. "
            f"This one has {', '.join(_interfaces())}."
        ) from error


def _interfaces() -> dict[str, list[str]]:
    """Those that have addresses, with them."""
    addresses = {
        name: [each.address for each in held if each.family in (socket.AF_INET, socket.AF_INET6)]
        for name, held in psutil.net_if_addrs().items()
    }
    return {name: held for name, held in addresses.items() if held}


def _address_towards(host: str) -> str | None:
    """This machine's address on the route to a host, unless that is the loopback."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # For a datagram socket, this only looks up the route.
                address = probe.getsockname()[0]
                return None if ip_address(address).is_loopback else address
    return None


def _suits_nccl(interface: str) -> bool:
    """NCCL_SOCKET_IFNAME lists prefixes, or after `=` whole names. After `^`, they are the ones to avoid."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    listed = setting.removeprefix("^")
    names = tuple(name.partition(":")[0] for name in listed.removeprefix("=").split(",") if name)
    is_listed = interface in names if listed.startswith("=") else interface.startswith(names)
    return not is_listed and interface != "lo" if setting.startswith("^") else is_listed
