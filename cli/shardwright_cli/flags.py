"""The flags that subcommands share with kubectl, and the name that the command was called by."""

import shlex
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

CALLED_AS = Path(sys.argv[0]).name
PROGRAM = "kubectl shardwright" if CALLED_AS.startswith("kubectl") else "shardwright"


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
