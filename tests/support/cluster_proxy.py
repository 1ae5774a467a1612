"""One address in front of several servers, as a load balancer or Docker's DNS gives."""

import itertools
import select
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

from tests.support.network import LOOPBACK


class _Relay(BaseRequestHandler):
    def handle(self):
        ports, first = self.server.ports, next(self.server.turns)
        for turn in range(first, first + len(ports)):
            try:
                backend = socket.create_connection((LOOPBACK, ports[turn % len(ports)]))
            except OSError:
                continue
            with backend, suppress(OSError):
                self._copy({self.request: backend, backend: self.request})
            return

    @staticmethod
    def _copy(peers):
        for end in peers:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            for end in select.select(list(peers), [], [])[0]:
                if not (data := end.recv(65536)):
                    return
                peers[end].sendall(data)


class _Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64


@contextmanager
def failover_proxy(ports):
    """Gives its port. Connections go to `ports` in turn, past any that refuses; one that breaks is not sent again."""
    with _Server((LOOPBACK, 0), _Relay) as server:
        server.ports, server.turns = list(ports), itertools.count()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
