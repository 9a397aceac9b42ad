"""The flags that subcommands share with kubectl, the command's own name, and the operator's labels."""

import shlex
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from shardwright.api import labels

CALLED_AS = Path(sys.argv[0]).name
PROGRAM = "kubectl shardwright" if CALLED_AS.startswith("kubectl") else "shardwright"
OPERATOR_LABELS = {"app.kubernetes.io/name": "shardwright", labels.COMPONENT: "operator"}
OPERATOR_SELECTOR = ",".join(f"{key}={value}" for key, value in OPERATOR_LABELS.items())


class Output(StrEnum):
    """The values of --output."""

    TABLE = "table"
    JSON = "json"
    YAML = "yaml"


@dataclass(frozen=True)
class Target:
    """The cluster and namespace that a command is aimed at. What is None comes from the kubeconfig."""

    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    def in_namespace(self, namespace: str | None) -> "Target":
        return Target(namespace, self.context, self.kubeconfig)

    def flags(self) -> str:
        """Format the flags for a command that is suggested to the user, so that it goes to the same place."""
        given = {"-n": self.namespace, "--context": self.context, "--kubeconfig": self.kubeconfig}
        return "".join(f" {flag} {shlex.quote(value)}" for flag, value in given.items() if value)
