"""A TCP proxy on loopback that loses or delays chosen replies."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._rules = []
        self._sockets = []
        self.faults = self.sent_bytes = 0
        self.release = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self, request, then=lambda: None):
        """Close the connection in place of the next reply to a request that holds these bytes."""
        self._rules.append((request, "drop", then))

    def swallow(self, request):
        """Lose that reply, and leave the connection open."""
        self._rules.append((request, "swallow", lambda: None))

    def delay(self, request):
        """Hold that reply until `release` is set."""
        self._rules.append((request, "pass", self.release.wait))

    def hang_up(self):
        """End every open connection."""
        for end in list(self._sockets):
            _shut(end)

    def close(self):
        self.release.set()
        for end in (self._listener, *self._sockets):
            _shut(end)
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.socket()
                self._sockets += [near, far]
                if far.connect_ex(("127.0.0.1", self._port)):
                    _shut(near)
                    continue
                due = []
                for end, pump in ((near, self._requests), (far, self._replies)):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=pump, args=(near, far, due), daemon=True).start()

    def _requests(self, near, far, due):
        with contextlib.suppress(OSError):
            while data := near.recv(1 << 16):
                if self._rules and self._rules[0][0] in data:
                    due.append(self._rules.pop(0))
                self.sent_bytes += len(data)
                far.sendall(data)
        _shut(far)

    def _replies(self, near, far, due):
        action = "pass"
        with contextlib.suppress(OSError):
            while data := far.recv(1 << 16):
                if due:
                    _, action, then = due.pop()
                    self.faults += 1
                    then()
                if action == "drop":
                    break
                if action == "pass":
                    near.sendall(data)
        _shut(near)


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
