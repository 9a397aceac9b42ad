"""The processor architectures that `plan` takes the workers' image to run on. It cannot ask the image itself."""

from contextlib import suppress

from typer import BadParameter

from shardwright.records import Json
from shardwright_cli.flags import OPERATOR_LABELS

_KNOWN = ("amd64", "arm64", "ppc64le", "riscv64", "s390x")  # as kubernetes.io/arch has them


def read_architectures(text: str) -> tuple[str, ...]:
    """Parse the value of --arch."""
    names = tuple(name.strip() for name in text.split(","))
    for name in names:
        if name not in _KNOWN:
            raise BadParameter(f"{name[:40]!a} is not one of {', '.join(_KNOWN)}", param_hint="--arch")
    return names


def image_architectures(nodes: list[Json], pods: list[Json]) -> tuple[str, ...]:
    """Return the operator's setting if one of `pods` is the operator's, or else a guess. If empty, any will do."""
    by_node = {}
    for node in nodes:
        with suppress(KeyError, TypeError):
            by_node[str(node["metadata"]["name"])] = str(node["metadata"]["labels"]["kubernetes.io/arch"])
    with suppress(AttributeError, LookupError, TypeError):  # a file that was written by hand may lack any part
        operator = _newest_operator(pods)
        variables = {item["name"]: item.get("value", "") for item in operator["spec"]["containers"][0].get("env", [])}
        listed = tuple(filter(None, variables.get("SHARDWRIGHT_ARCHITECTURES", "").split(",")))
        return listed or (by_node[operator["spec"]["nodeName"]],)
    return ("amd64",) if "amd64" in by_node.values() else ()


def _newest_operator(pods: list[Json]) -> Json:
    """Raises IndexError if none is ready. One that is not may be on a node that its image cannot run on."""

    def is_ready_operator(pod: Json) -> bool:
        conditions = pod.get("status", {}).get("conditions", [])
        is_ready = any((item["type"], item["status"]) == ("Ready", "True") for item in conditions)
        return is_ready and OPERATOR_LABELS.items() <= pod.get("metadata", {}).get("labels", {}).items()

    return sorted(filter(is_ready_operator, pods), key=lambda pod: pod["metadata"].get("creationTimestamp", ""))[-1]
