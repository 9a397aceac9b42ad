"""The inputs of `plan` and `run`: a manifest for this machine, and the objects that describe nodes."""

import os
from dataclasses import dataclass

from shardwright.api.documents import read_objects
from shardwright.api.manifest import Manifest, read_manifest
from shardwright.api.spec import KIND
from shardwright.errors import SpecError
from shardwright.records import Json
from shardwright_operator.planner.inventory.claims import read_claims
from shardwright_operator.planner.inventory.nodes import Inventory, read_inventory


@dataclass(frozen=True)
class ClusterObjects:
    """The Nodes to plan for, with the Pods and InferenceClusters that already claim a part of them."""

    nodes: list[Json]
    pods: list[Json]
    clusters: list[Json]
    namespace: str = "default"

    def key(self, manifest: Manifest) -> tuple[str, str]:
        return manifest.namespace or self.namespace, manifest.name

    def inventory(self, manifest: Manifest) -> Inventory:
        try:
            claims = read_claims(self.pods, self.clusters, self.key(manifest))
        except (AttributeError, KeyError, TypeError):
            raise SpecError("a Pod or InferenceCluster among the nodes is not as kubectl prints them") from None
        return read_inventory(self.nodes, claims, manifest.spec)


def read_cluster_objects(path: str) -> ClusterObjects:
    """Read a file of Nodes, as kubectl prints them. It may hold Pods and InferenceClusters too."""
    objects = read_objects(path)

    def of_kind(kind: str) -> list[Json]:
        return [item for item in objects if item.get("kind", "Node") == kind]

    nodes = of_kind("Node")
    if not nodes or not all(isinstance(node.get("metadata"), dict) and "name" in node["metadata"] for node in nodes):
        raise SpecError(f"{path} must hold Nodes, each with metadata.name; make it with kubectl get nodes -o yaml")
    return ClusterObjects(nodes, of_kind("Pod"), of_kind(KIND))


def read_local_manifest(path: str) -> Manifest:
    """Read a manifest whose source this machine must open, and put the user's hub token in HF_TOKEN."""
    manifest = read_manifest(path)
    source = manifest.spec.model.source
    if source.startswith("pvc://"):
        raise SpecError(f"{source} can be read only in a cluster; here, use file:///path or hf://owner/repo")
    if source.startswith("hf://") and "HF_TOKEN" not in os.environ:
        from huggingface_hub import get_token

        if token := get_token():  # from `hf auth login`
            os.environ["HF_TOKEN"] = token
    return manifest
