"""The search for a kubeconfig and its context, by kubectl's rules.

The Python client's own rules differ: there the last file wins.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import yaml

from shardwright.errors import ShardwrightError


class KubeconfigError(ShardwrightError):
    """There is no usable kubeconfig, or it lacks the context."""


@dataclass(frozen=True)
class Kubeconfig:
    """The kubeconfig files that exist, and the contexts in them."""

    files: str  # as in KUBECONFIG
    contexts: list[str]
    current: str | None

    def choose(self, context: str | None) -> str:
        chosen = context or self.current
        if chosen is None or chosen not in self.contexts:
            missing = f"no context {chosen}" if chosen else "no current context"
            advice = f"pass --context with one of {', '.join(self.contexts)}" if self.contexts else "pass --kubeconfig"
            raise KubeconfigError(f"{self.files} has {missing}; {advice}")
        return chosen


def read_kubeconfig(given: str | None) -> Kubeconfig:
    candidates = [given] if given else (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    files: list[str] = []
    contexts: list[str] = []
    current = None
    for name in map(os.path.expanduser, filter(None, candidates)):
        try:
            if content := yaml.safe_load(Path(name).read_bytes()):
                contexts += [str(item["name"]) for item in content.get("contexts") or []]
                current = current or content.get("current-context") or None
                files.append(name)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise KubeconfigError(f"cannot read {name}: {error.strerror}; pass another --kubeconfig") from None
        except (yaml.YAMLError, ValueError, AttributeError, LookupError, TypeError):  # their texts may quote a token
            raise KubeconfigError(f"{name} is not a kubeconfig; mend it, or pass another --kubeconfig") from None
    if not files:
        raise KubeconfigError(f"there is no kubeconfig at {', '.join(candidates)}; set KUBECONFIG or pass --kubeconfig")
    return Kubeconfig(os.pathsep.join(files), list(dict.fromkeys(contexts)), current)
