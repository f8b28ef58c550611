"""A bare connection to a server, for requests that the SDK would not send."""

import http.client
import socket


class Wire:
    def __init__(self, server, tls=None):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=20)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send, self._file = self.socket.sendall, self.socket.makefile("rb")

    def reply(self, has_body=True):
        status = int(self._file.readline().split()[1])
        self.headers = http.client.parse_headers(self._file)
        return status, self._file.read(has_body * int(self.headers.get("content-length", 0)))

    def status(self, data=b""):
        self.send(data)
        return self.reply()[0]

    def has_ended(self):
        return self._file.read() == b""

    def close(self):
        self._file.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
