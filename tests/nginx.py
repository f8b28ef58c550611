"""The real nginx on loopback, with its defaults but for what a test passes."""

import socket
import subprocess

from programs import environment, require

_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


class Nginx:
    def __init__(self, folder, config):
        """`config` goes into the `http` block, and says `listen ADDRESS;` in its one server."""
        program = require("nginx")
        folder.mkdir()
        self._requests = folder / "access.log"
        paths = "".join(f"{kind}_temp_path {kind};" for kind in _TEMPORARY)
        # nginx takes over the sockets that NGINX lists, so no other test can take its port first.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setblocking(False)
            address = f"127.0.0.1:{listener.getsockname()[1]}"
            # Only root's nginx heeds `user`. As "nobody", it could not write to the test's folder.
            (folder / "nginx.conf").write_text(
                "daemon off; user root; pid nginx.pid; error_log error.log; events {} "
                f"http {{ log_format short '$status $request_uri'; access_log access.log short; "
                f"{paths} {config.replace('ADDRESS', address)} }}"
            )
            self._process = subprocess.Popen(
                [program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"],
                env=environment(NGINX=f"{listener.fileno()};"),
                pass_fds=[listener.fileno()],
            )
        self.url = f"http://{address}"

    def count(self, status):
        """How many requests it has answered with this status."""
        lines = self._requests.read_text().splitlines() if self._requests.exists() else []
        return sum(line.startswith(f"{status} ") for line in lines)

    def stop(self):
        self._process.terminate()
        self._process.wait()


def plain_config(urls, directives=""):
    """Passes the prefix `/0/` to the first url, `/1/` to the second, and so on."""
    locations = (f"location /{n}/ {{ proxy_pass {url}/; }}" for n, url in enumerate(urls))
    return f"server {{ listen ADDRESS; {directives} {' '.join(locations)} }}"
