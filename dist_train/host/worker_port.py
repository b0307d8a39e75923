"""Keeps every host but a group's own off TensorFlow's worker port.

TensorFlow binds the port on every interface, and runs any graph that it is sent. So a decoy takes
the port first and lets TensorFlow's socket share it (`SO_REUSEPORT`). A BPF program then tells the
kernel which of the two gets each new connection. The decoy's queue is full, so what it gets has no
answer. This needs no privileges, and no data passes through us.
"""

import contextlib
import ctypes
import errno
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable, Sequence

from dist_train.errors import Error, UsageError

PEERS_VARIABLE = "DIST_TRAIN_PEERS"
Network = ipaddress.IPv4Network | ipaddress.IPv6Network
Instruction = tuple[int, int, int, int]  # An opcode, two jumps and a constant.

_SO_ATTACH_REUSEPORT_CBPF = 51
_LOAD_WORD, _LOAD_BYTE, _STORE, _RECALL = 0x20, 0x30, 0x02, 0x60
_AND, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x54, 0x05, 0x15, 0x06
_IP_HEADER = -0x100000 % 2**32
_SOURCE = {4: (12, 1), 6: (8, 4)}  # By version of IP: the address's offset, and its 32-bit words.
_DECOY, _SERVER = 0, 1  # The kernel numbers the sockets in the order in which they listen.


def listener(port: int, is_shared: bool = False, backlog: int | None = None) -> socket.socket:
    """Listens on every interface, with the same kind of socket as gRPC would."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        family = socket.AF_INET6
    except OSError:
        family = socket.AF_INET
    try:
        return socket.create_server(
            ("", port),
            family=family,
            backlog=backlog,
            reuse_port=is_shared,
            dualstack_ipv6=family == socket.AF_INET6,
        )
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise Error(f"Another process uses port {port}. End it, or choose another port.") from None


def close_to_strangers(port: int, members: Iterable[str]) -> None:
    """Admits only loopback and these addresses to the server that this process starts next.

    It holds for as long as the process lives, and across `exec`.
    """
    given = os.environ.get(PEERS_VARIABLE, "").replace(",", " ").split()
    if given == ["any"]:
        return
    try:
        admitted = [
            ipaddress.ip_network(each.partition("%")[0], strict=False)
            for each in ("127.0.0.0/8", "::1", *members, *given)
        ]
    except ValueError as error:
        raise UsageError(
            f"{PEERS_VARIABLE} takes addresses or networks, or any: {error}."
        ) from None
    with listener(port, is_shared=True, backlog=0) as decoy:
        with contextlib.suppress(TimeoutError):  # Someone else has filled its queue.
            socket.create_connection(("127.0.0.1", port), timeout=0.2).close()
        try:
            _attach(decoy, _program(admitted))
        except OSError as error:
            raise UsageError(
                f"Port {port} cannot be closed to other hosts on this system ({error}). Keep them "
                f"out with a firewall, and then set {PEERS_VARIABLE}=any."
            ) from None
        os.set_inheritable(decoy.detach(), True)
    os.environ["TF_GRPC_REUSE_PORT"] = "true"


def _attach(decoy: socket.socket, program: Sequence[Instruction]) -> None:
    if sys.platform != "linux":
        raise OSError("it takes Linux")
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    decoy.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, described)


def _program(admitted: Sequence[Network]) -> list[Instruction]:
    """Assembles classic BPF that picks the socket for a packet's source address."""
    program: list[Instruction] = []
    for version, (offset, words) in _SOURCE.items():
        block = []
        for n in range(words):  # A word of the packet costs more instructions than one of memory.
            block += [(_LOAD_WORD, 0, 0, _IP_HEADER + offset + 4 * n), (_STORE, 0, 0, n)]
        for network in dict.fromkeys(each for each in admitted if each.version == version):
            block += _admitting(network, words)
        program += [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_AND, 0, 0, 0xF0)]
        program += [(_JUMP_IF_EQUAL, 1, 0, version << 4), (_JUMP, 0, 0, len(block)), *block]
    return [*program, (_RETURN, 0, 0, _DECOY)]


def _admitting(network: Network, words: int) -> list[Instruction]:
    """Assembles code that admits an address in `network`, and otherwise falls through."""
    masks, values = (struct.unpack(f">{words}I", a.packed) for a in (network.netmask, network[0]))
    code = [(_RETURN, 0, 0, _SERVER)]
    for n in reversed(range(words)):
        masking = [(_AND, 0, 0, masks[n])] if masks[n] != 2**32 - 1 else []
        code = [(_RECALL, 0, 0, n), *masking, (_JUMP_IF_EQUAL, 0, len(code), values[n]), *code]
    return code
