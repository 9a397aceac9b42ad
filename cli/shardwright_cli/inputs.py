"""The inputs of `plan` and `run`: a manifest or a source for this machine, and the objects that describe nodes."""

import os
from dataclasses import dataclass
from pathlib import Path

from shardwright.api.documents import read_objects
from shardwright.api.hub_names import hub_name
from shardwright.api.manifest import Manifest, parse_spec, read_manifest
from shardwright.api.spec import KIND
from shardwright.errors import SpecError
from shardwright.records import Json
from shardwright_operator.planner.inventory.claims import read_claims
from shardwright_operator.planner.inventory.nodes import read_inventory
from shardwright_operator.planner.inventory.pools import Inventory


@dataclass(frozen=True)
class ClusterObjects:
    """The Nodes to plan for, with the Pods and InferenceClusters that already claim a part of them."""

    nodes: list[Json]
    pods: list[Json]
    clusters: list[Json]
    namespace: str = "default"
    architectures: tuple[str, ...] = ()  # those that the workers can run on; if empty, any

    def key(self, manifest: Manifest) -> tuple[str, str]:
        return manifest.namespace or self.namespace, manifest.name

    def inventory(self, manifest: Manifest) -> Inventory:
        try:
            claims = read_claims(self.pods, self.clusters, self.key(manifest))
        except (AttributeError, KeyError, TypeError):
            raise SpecError("a Pod or InferenceCluster among the nodes is not as kubectl prints them") from None
        return read_inventory(self.nodes, claims, manifest.spec, self.architectures)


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
    return _for_this_machine(read_manifest(path))


def read_manifest_or_source(given: str) -> Manifest:
    """Read a manifest as `read_local_manifest` does or, given a model's source or path, make one that has only that."""
    path = Path(given)
    if "://" in given:
        source = given
    elif not os.path.lexists(given) and (on_hub := _without_scheme(given)):
        source = on_hub
    elif given and os.path.isdir(given):
        source = f"file://{os.path.realpath(path)}"
    elif path.suffix.lower() == ".gguf":
        # The file keeps its name, since in Hugging Face's cache it is a link to one with no suffix.
        source = f"file://{Path(os.path.realpath(path.parent), path.name)}"
    elif path.suffix == ".safetensors" or path.name == "config.json":
        raise SpecError(f"{given} is only a part of a model; name its folder, {path.parent}")
    elif given != "-" and not os.path.lexists(given):
        raise SpecError(
            f"there is no file or folder {given}; give a manifest, a .gguf file, a model's folder, "
            "or a source such as hf://owner/repo"
        )
    else:
        return read_local_manifest(given)
    # It has no name, so that it is never taken for a change to a model that runs.
    return _for_this_machine(Manifest("", None, parse_spec({"model": {"source": source}})))


def _without_scheme(given: str) -> str | None:
    """Return the source for a name as Ollama or llama.cpp takes it. A bare owner/repo may be a mistyped path."""
    if hub_name(f"https://{given}"):
        return f"https://{given}"
    name = hub_name(f"hf://{given}")
    return f"hf://{given}" if name and name.tag else None


def _for_this_machine(manifest: Manifest) -> Manifest:
    sources = manifest.spec.model.sources.values()
    for source in sources:
        if source.startswith("pvc://"):
            raise SpecError(f"{source} can be read only in a cluster; here, use file:///path or hf://owner/repo")
    if any(map(hub_name, sources)) and "HF_TOKEN" not in os.environ:
        from huggingface_hub import get_token

        if token := get_token():  # from `hf auth login`
            os.environ["HF_TOKEN"] = token
    return manifest
