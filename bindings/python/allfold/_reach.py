"""Finds where ranks that can already exchange messages reach rank 0, by trying.

A host's name tells nothing: it may be unknown, stand for loopback, or be that of several machines.
So rank 0 listens for a moment, and answers every caller with a random mark. Each other rank calls
all of rank 0's addresses at once and sends nothing. An address serves if the mark comes back.
"""

import contextlib
import ctypes
import ipaddress
import os
import secrets
import selectors
import socket
import threading
import urllib.parse
from collections.abc import Iterator
from typing import Any

# The offer's name for rank 0's own network namespace, where no port is needed.
HERE = "@"

# Waits are counted in slices, so that time in which the process was stopped does not count.
_SLICE = 0.05
_SLICES_FOR_THE_REST = 5  # After one address has served. A firewall may leave the others silent.


class _Interface(ctypes.Structure):
    """The start of C's `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def reserve_standard_descriptors() -> None:
    """As the library does, so that no socket here becomes a closed standard error."""
    with contextlib.suppress(OSError):
        while (placeholder := os.open(os.devnull, os.O_PATH)) <= 2:
            pass
        os.close(placeholder)


def _own_addresses() -> list[str]:
    """Those of this machine that another may reach, IPv4 first."""
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        return []
    spans: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}
    found, pointer = [], first.value
    while pointer:
        entry = _Interface.from_address(pointer)
        pointer = entry.next
        if entry.address and (span := spans.get(ctypes.c_ushort.from_address(entry.address).value)):
            found.append(ipaddress.ip_address(ctypes.string_at(entry.address + span[0], span[1])))
    libc.freeifaddrs(first)
    found = [one for one in found if not one.is_loopback]
    found = [one for one in found if one.version == 4 or not one.is_link_local]
    return [str(one) for one in sorted(found, key=lambda one: (one.version, one.is_link_local))]


def _resolved(names: list[str]) -> list[str]:
    """What the names stand for, as far as the resolver says so within a second."""
    found: list[str] = []

    def ask() -> None:
        for name in names:
            with contextlib.suppress(OSError, UnicodeError):
                entries = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
                found.extend(str(entry[4][0]) for entry in entries)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(1)
    return list(found)


def _listen(place: str) -> socket.socket:
    """At `place`, which is as the option listen_address, or else at every address."""
    if not place:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", 0), family=family, backlog=4096, dualstack_ipv6=both)
    bare_ipv6 = place.count(":") > 1 and not place.startswith("[")
    parts = urllib.parse.urlsplit(f"//[{place}]" if bare_ipv6 else f"//{place}".replace(" ", ""))
    family, _, _, _, address = socket.getaddrinfo(parts.hostname, parts.port or 0)[0]
    both = family == socket.AF_INET6
    return socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=both)


@contextlib.contextmanager
def _answering(listener: socket.socket, mark: str) -> Iterator[None]:
    done = threading.Event()

    def answer() -> None:
        while not done.is_set():
            with contextlib.suppress(OSError), listener.accept()[0] as caller:
                caller.send(mark.encode(), socket.MSG_NOSIGNAL)

    listener.settimeout(_SLICE / 5)
    thread = threading.Thread(target=answer, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def offer_here() -> Iterator[dict[str, Any]]:
    """Rank 0's side, for ranks in its own network namespace. It opens no port."""
    mark = secrets.token_hex(16)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0allfold-{mark}")
        listener.listen(4096)
        with _answering(listener, mark):
            yield {"mark": mark, "hosts": [HERE], "port": 0}


@contextlib.contextmanager
def offer_network(names: list[str], listen_address: str) -> Iterator[dict[str, Any]]:
    """Rank 0's side, for the rest. The addresses of `names` are preferred, in that order."""
    mark, own = secrets.token_hex(16), _own_addresses()
    named = [host for host in _resolved(names) if not ipaddress.ip_address(host).is_loopback]
    # Loopback comes last, for a rank on this machine where nothing else serves.
    hosts = list(dict.fromkeys([*named, *own, "127.0.0.1"]))
    with _listen(listen_address) as listener, _answering(listener, mark):
        host, port = listener.getsockname()[:2]
        yield {"mark": mark, "hosts": hosts, "port": port, "own": own, "listens": host}


def _call(host: str, offer: dict[str, Any], stack: contextlib.ExitStack) -> socket.socket:
    family = socket.AF_UNIX if host == HERE else socket.AF_INET6 if ":" in host else socket.AF_INET
    call = stack.enter_context(socket.socket(family))
    call.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        call.connect(f"\0allfold-{offer['mark']}" if host == HERE else (host, offer["port"]))
    return call


def reached(offer: dict[str, Any], seconds: float) -> list[str]:
    """The offer's hosts at which this rank hears rank 0, in the offer's order."""
    served = set()
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for host in offer["hosts"]:
            with contextlib.suppress(OSError):
                selector.register(_call(host, offer, stack), selectors.EVENT_READ, host)
        slices = max(1, round(seconds / _SLICE))
        while selector.get_map() and slices > 0:
            events = selector.select(_SLICE)
            slices -= not events
            for key, _ in events:
                call: Any = key.fileobj
                selector.unregister(call)
                with contextlib.suppress(OSError):
                    if call.recv(256) == offer["mark"].encode():
                        served.add(key.data)
                        slices = min(slices, _SLICES_FOR_THE_REST)
    return [host for host in offer["hosts"] if host in served]
