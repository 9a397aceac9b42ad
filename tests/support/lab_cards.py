"""Stand-in GPUs for a kubelab's nodes. They reach the pods on the volume that also holds the models."""

import shutil
from pathlib import Path

from shardwright.protocol.control import VOLUME_PATH
from shardwright.quantity import MIB
from tests.support.manifests import manifest


class LabCards:
    """`folder` is the volume, into which a test puts its models."""

    def __init__(self, lab, folder):
        self._lab, self.folder = lab, folder
        shutil.copy(Path(__file__).with_name("card_stand_in") / "sitecustomize.py", folder)
        lab.claim("models", "ReadOnlyMany", folder)
        lab.set_memory("1Mi", "1Mi", "1Mi")

    def plug_in(self, node, *mib, label=None):
        """Give a node cards, which pods get in this order, and return their sizes in bytes by PCI address.

        As GPU Feature Discovery does, it labels only the cards of one size: `label`, or else the first card's.
        """
        sizes = {f"0000:{number:02}:00.0": size * MIB for number, size in enumerate(mib, start=1)}
        slots = self.folder / "cards" / node
        slots.mkdir(parents=True)
        for address, size in sizes.items():
            (slots / address).write_text(str(size))
        label = label or mib[0]
        self._lab.set_gpu(node, label, units=len(mib), count=mib.count(label), **{"sharing-strategy": "none"})
        return sizes

    def manifest(self, path, name="test", model=None, **spec):
        """A manifest for the model at this path in `folder`, whose workers find the cards."""
        pods = {"env": [{"name": "PYTHONPATH", "value": VOLUME_PATH}]}
        return manifest(f"pvc://models/{path}", name, model, pods=pods, **spec)
