"""What planning reads of Nodes and of others' Pods. The rest, nine tenths of each, is neither kept nor news."""

import json
import sys
from functools import lru_cache

from shardwright.api import labels
from shardwright.records import Json


def _only(whole: Json | None, *keys: str) -> Json:
    return {key: whole[key] for key in keys if key in whole} if whole else {}


def node(whole: Json) -> Json:
    metadata, status = whole["metadata"], whole.get("status", {})
    tags = {sys.intern(key): sys.intern(value) for key, value in metadata.get("labels", {}).items()}
    ready = [_only(item, "type", "status") for item in status.get("conditions", []) if item["type"] == "Ready"]
    return {
        "metadata": _only(metadata, "name", "deletionTimestamp") | {"labels": tags},
        "spec": _only(whole.get("spec"), "taints", "unschedulable"),
        "status": _only(status, "allocatable", "capacity") | {"conditions": ready},
    }


def pod(whole: Json) -> Json:
    """Without its name, so one that is replaced by its like is no change."""
    metadata, spec = whole["metadata"], whole["spec"]
    needs = _only(spec, "resources", "overhead")
    for group in ("containers", "initContainers"):
        needs[group] = [_only(container, "resources", "restartPolicy") for container in spec.get(group, [])]
    tags = _only(metadata.get("labels"), labels.CLUSTER, labels.WORKER)
    return {
        "metadata": _shared(json.dumps({"namespace": metadata["namespace"], "labels": tags})),
        "spec": _shared(json.dumps(needs)) | {"nodeName": sys.intern(spec["nodeName"])},
    }


@lru_cache(maxsize=2048)
def _shared(text: str) -> Json:
    """Most pods ask for what many others do."""
    parsed: Json = json.loads(text)
    return parsed
