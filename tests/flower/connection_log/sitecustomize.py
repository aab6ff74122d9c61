"""With this folder on PYTHONPATH, every Python process logs the hosts that it tries to reach."""

import os
import sys


def _record(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with open(os.environ["WATCH_LOG"], "a") as log:
        log.write(f"{host}\n")


sys.addaudithook(_record)
