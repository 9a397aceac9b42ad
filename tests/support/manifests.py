"""Manifests and nodes, written briefly."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "smollm2.yaml"


def manifest(source, name="test", model=None, **spec):
    source = f"file://{source}" if isinstance(source, Path) else source
    return {
        "apiVersion": "shardwright.dev/v1alpha1",
        "kind": "InferenceCluster",
        "metadata": {"name": name},
        "spec": {"model": {"source": source, **(model or {})}, **spec},
    }


def node(name, memory="64Gi", labels=None, offers=None, ready=True, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": spec,
        "status": {
            "allocatable": {"cpu": "8", "memory": str(memory), "pods": "110", **(offers or {})},
            "conditions": [{"type": "Ready", "status": str(ready)}],
        },
    }


def gpu_node(name, mib, count=1, labels=None, **more):
    labels = {"nvidia.com/gpu.memory": str(mib), "nvidia.com/gpu.count": str(count), **(labels or {})}
    return node(name, labels=labels, **{"offers": {"nvidia.com/gpu": str(count)}, **more})


def pod(node_name, requests, name="other", **status):
    return {
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"nodeName": node_name, "containers": [{"resources": {"requests": requests}}]},
        "status": status,
    }


def save(path, *objects):
    """In one step, since a running `shardwright run` may be watching it."""
    draft = path.with_suffix(".draft")
    draft.write_text(yaml.safe_dump_all(json.loads(json.dumps(objects))))
    return draft.replace(path)
