"""The image's health check. It runs every few seconds, so it does not import the SDK."""

import http.client
import os
import ssl
import sys


def main() -> None:
    port = os.environ["REPLAYHUB_PORT"]
    # Like the server, ignore the address that Kubernetes puts there.
    port = "8000" if "://" in port else port
    # Unlike urllib, http.client ignores the proxy variables that Docker may pass in.
    address = f"127.0.0.1:{port}"
    connection = http.client.HTTPConnection(address, timeout=8)
    if os.environ.get("REPLAYHUB_TLS_CERT"):
        # The certificate names the public host, and loopback has nobody in between.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(address, timeout=8, context=context)
    try:
        connection.request("GET", "/healthz")
        status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"no answer from {address}: {error}")
    if status != 200:
        sys.exit(f"/healthz answered {status}")


if __name__ == "__main__":
    main()
