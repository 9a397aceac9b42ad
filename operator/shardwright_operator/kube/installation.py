"""The facts about this replica of the operator that the chart passes in its environment."""

import os
import socket
import uuid
from dataclasses import dataclass


@dataclass(frozen=True)
class Installation:
    """Where this replica of the operator runs, and which namespaces it manages."""

    in_cluster: bool
    lease: tuple[str, str]  # the namespace and name of the Lease for leader election
    replica: str  # its identity in the election
    namespaces: tuple[str, ...]  # if empty, all
    host: str | None  # the address to listen on; if None, every address of IPv4 and IPv6

    @classmethod
    def from_environment(cls) -> "Installation":
        in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ
        namespace, _, name = os.environ.get("SHARDWRIGHT_LEASE", "default/shardwright-operator").partition("/")
        # In a cluster this is the pod's name, so that after a crash it leads again at once.
        replica = socket.gethostname()
        if not in_cluster:  # two replicas may share a host
            replica += f"-{uuid.uuid4().hex[:8]}"
        return cls(
            in_cluster=in_cluster,
            lease=(namespace, name),
            replica=replica,
            namespaces=tuple(filter(None, os.environ.get("SHARDWRIGHT_NAMESPACES", "").split(","))),
            host=os.environ.get("SHARDWRIGHT_LISTEN"),
        )
