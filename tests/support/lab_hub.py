"""For a kubelab: HOST TOKEN NAME=FOLDER... It prints its URL, then the bytes sent for each line that it reads."""

import sys

from tests.support.hub import Hub

if __name__ == "__main__":
    host, token, *repositories = sys.argv[1:]
    with Hub(dict(item.split("=", 1) for item in repositories), host) as hub:
        hub.token = token or None
        print(hub.url, flush=True)
        for _ in sys.stdin:
            print(hub.bytes_sent, flush=True)
