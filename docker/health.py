"""The worker image's health check. It imports little, since it runs every few seconds."""

import http.client
import os
import ssl
import sys

port = int(os.environ["TELETENSOR_HTTP"].rpartition(":")[2])
unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It asks only whether this container serves.
unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
for connection in (
    http.client.HTTPConnection("127.0.0.1", port, timeout=4),
    http.client.HTTPSConnection("127.0.0.1", port, timeout=4, context=unverified),
):
    try:
        connection.request("GET", "/healthz")
        sys.exit(connection.getresponse().status != 200)
    except (OSError, http.client.HTTPException) as error:
        print(error)
sys.exit(1)
