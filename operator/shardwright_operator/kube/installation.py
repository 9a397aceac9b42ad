"""Where this replica of the operator runs, and what it looks after. From the chart."""

import os
import socket
import uuid
from dataclasses import dataclass


@dataclass(frozen=True)
class Installation:
    in_cluster: bool
    lease: tuple[str, str]  # namespace and name
    replica: str
    namespaces: tuple[str, ...]  # none: all
    host: str | None  # to listen on; none: every address, of IPv4 and IPv6

    @classmethod
    def from_environment(cls) -> "Installation":
        in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ
        namespace, _, name = os.environ.get("SHARDWRIGHT_LEASE", "default/shardwright-operator").partition("/")
        return cls(
            in_cluster=in_cluster,
            lease=(namespace, name),
            # A pod's name, so that after a crash it leads again at once. Elsewhere two may share a host.
            replica=socket.gethostname() + ("" if in_cluster else f"-{uuid.uuid4().hex[:8]}"),
            namespaces=tuple(filter(None, os.environ.get("SHARDWRIGHT_NAMESPACES", "").split(","))),
            host=os.environ.get("SHARDWRIGHT_LISTEN"),
        )
