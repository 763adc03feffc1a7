"""Where a group's hosts meet: to share short texts, and as a barrier for gloo, which gives up after a fixed 30 s.

Paddle's store could serve, but each request to it takes 44 ms, and a pass through the model meets hundreds
of times. These sockets take a round trip, and they close when a rank dies, so nobody waits for the dead.
"""

import json
import os
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# A machine that loses power closes nothing. These notice its silence after two minutes.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 9}


class RankLost(ConnectionError):
    """Another rank has ended. Its own log says why."""


def own_host() -> str:
    """The address that the launcher gave this rank."""
    return os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]


def link_to_first(store: Any, key: str, rank: int, size: int) -> list[socket.socket]:
    """Connect each member to the first, whose address they find under `key` in Paddle's `store`."""
    if rank == 0:
        with suppress(ValueError, OSError):  # the usual limit of 1,024 files is less than a large job's ranks
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        with socket.create_server((own_host(), 0), backlog=size) as server:
            store.set(key, f"{own_host()}:{server.getsockname()[1]}")
            links = [server.accept()[0] for _ in range(size - 1)]
    else:
        host, _, port = store.get(key).decode().rpartition(":")
        links = [socket.create_connection((host, int(port)))]
    for link in links:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return links


class MeetingPoint:
    def __init__(self, store: Any, key: str, rank: int, size: int) -> None:
        self._rank, self._links = rank, link_to_first(store, key, rank, size)

    def wait_for_all(self) -> None:
        self._exchange(b"")

    def share(self, text: str | None) -> dict[int, str]:
        line = b"" if text is None else json.dumps([self._rank, text]).encode() + b"\n"
        return dict(sorted(map(json.loads, self._exchange(line).splitlines())))

    def _exchange(self, message: bytes) -> bytes:
        """All the ranks' messages, joined."""
        with _noticing_loss():
            if self._rank == 0:
                message += b"".join(map(_receive, self._links))
            for link in self._links:
                link.sendall(len(message).to_bytes(4, "little") + message)
            return message if self._rank == 0 else _receive(self._links[0])


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RankLost("another rank has stopped; see its log for the reason") from error


def _receive(link: socket.socket) -> bytes:
    def exactly(count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := link.recv(count - len(data))):
                raise ConnectionResetError
            data += more
        return data

    return exactly(int.from_bytes(exactly(4), "little"))
