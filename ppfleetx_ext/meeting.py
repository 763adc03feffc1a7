"""A barrier with no time limit, for ranks on gloo, whose collectives give up after a fixed 30 s.

Paddle's store could serve, but each request to it takes 44 ms, and a pass through the model meets hundreds
of times. These sockets take a round trip, and they close when a rank dies, so nobody waits for the dead.
"""

import os
import socket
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
        self._is_host, self._links = rank == 0, link_to_first(store, key, rank, size)

    def wait_for_all(self) -> None:
        try:
            for action in (self._listen, self._signal) if self._is_host else (self._signal, self._listen):
                action()
        except OSError as error:
            raise RankLost("another rank has stopped; see its log for the reason") from error

    def _signal(self) -> None:
        for link in self._links:
            link.sendall(b".")

    def _listen(self) -> None:
        for link in self._links:
            if not link.recv(1):
                raise ConnectionResetError
