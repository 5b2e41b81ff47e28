"""A TCP relay on loopback that counts what a server sends, and can cut it off."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, server_port):
        self.received, self.limit, self.on_limit = 0, None, self.cut
        self._server_port, self._sockets = server_port, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Break the open connections."""
        while self._sockets:
            _close(self._sockets.pop())

    def close(self):
        _close(self._listener)
        self.cut()

    def _accept(self):
        with suppress(OSError):  # Until the relay is closed, or the server is gone.
            while True:
                client = self._listener.accept()[0]
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(client)
                server = socket.create_connection(("127.0.0.1", self._server_port))
                server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(server)
                for arguments in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()
        self.close()

    def _pump(self, source, target, counted):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.received += len(data) * counted
                if counted and self.limit is not None and self.received > self.limit:
                    self.limit = None
                    self.on_limit()
                target.sendall(data)
        _close(source)
        _close(target)


def _close(opened):
    with suppress(OSError):
        opened.shutdown(socket.SHUT_RDWR)
    opened.close()
