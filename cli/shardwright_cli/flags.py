"""The flags that verbs share with kubectl, and the name that the command was called by."""

import shlex
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

CALLED_AS = Path(sys.argv[0]).name
PROGRAM = "kubectl shardwright" if CALLED_AS.startswith("kubectl") else "shardwright"


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"
    YAML = "yaml"


@dataclass(frozen=True)
class Target:
    """Which cluster, and where in it. What is None comes from the kubeconfig."""

    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    def flags(self) -> str:
        """For a command that is suggested, so that it goes to the same place."""
        given = {"-n": self.namespace, "--context": self.context, "--kubeconfig": self.kubeconfig}
        return "".join(f" {flag} {shlex.quote(value)}" for flag, value in given.items() if value)
