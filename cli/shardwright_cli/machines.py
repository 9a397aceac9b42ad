"""The machines that `plan --gpus` and `--ram` describe, and the Node objects that stand for them."""

import re
from dataclasses import dataclass
from decimal import Decimal

from typer import BadParameter

from shardwright.api.spec import MAX_SHARDS, Spec
from shardwright.api.status import GpuFinding
from shardwright.quantity import GIB, MIB, TIB, format_bytes
from shardwright.records import Json
from shardwright_operator.planner.inventory.gpu_labels import NVIDIA

DEFAULT_RAM = 64 * GIB
CORES = 8
_NO_CARD = "none"
# Memory is sold in powers of two, so a card of "24 GB" has 24 GiB.
_UNITS = {"m": MIB, "g": GIB, "t": TIB}
_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *(?:([mgt])i?b?)?")
_REPEATED = re.compile(r"([1-9][0-9]{0,3}) *x *(.+)")
_LARGEST = {"--gpus": TIB, "--ram": 32 * TIB}
_EXAMPLES = {"--gpus": "24,12 for two machines, or 24+12 or 2x24 for one", "--ram": "128, or 128,64 for two machines"}


@dataclass(frozen=True)
class Machine:
    """One machine, with the memory of each of its cards and its RAM in bytes."""

    name: str
    cards: tuple[int, ...]
    ram: int

    def node(self, spec: Spec) -> Json:
        """Describe it as GPU Feature Discovery would, whose labels give one size for all of a node's cards."""
        node_labels = dict(spec.placement.node_selector)
        allocatable = {"cpu": str(CORES), "memory": str(self.ram)}
        if self.cards:
            node_labels[f"{NVIDIA}.memory"] = str(max(self.cards) // MIB)
            node_labels[f"{NVIDIA}.count"] = allocatable[NVIDIA] = str(len(self.cards))
        metadata = {"name": self.name, "labels": node_labels}
        return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"allocatable": allocatable}}

    def findings(self) -> list[GpuFinding]:
        """Return what its workers would find, which is the only way that a cluster learns of unlike cards."""
        if len(set(self.cards)) < 2:
            return []
        return [
            GpuFinding(
                worker=f"{self.name}-{number}-planned",
                node=self.name,
                resource=NVIDIA,
                found=True,
                memory_bytes=size,
                total_bytes=size,
            )
            for number, size in enumerate(self.cards, start=1)
        ]

    def __str__(self) -> str:
        sizes = " + ".join(map(format_bytes, self.cards))
        cards = {0: "no card", 1: f"a card of {sizes}"}.get(len(self.cards), f"cards of {sizes}")
        return f"{self.name}: {cards}, {format_bytes(self.ram)} of RAM, {CORES} cores"


def read_machines(gpus: str | None, ram: str | None) -> list[Machine]:
    """Parse the two flags, each of which has an entry for each machine. One size of RAM counts for all."""
    rams = [DEFAULT_RAM] if ram is None else [_size(entry, "--ram") for entry in ram.split(",")]
    cards = [()] * len(rams) if gpus is None else [_cards(entry) for entry in gpus.split(",")]
    if len(rams) == 1:
        rams *= len(cards)
    if len(rams) != len(cards):
        message = f"it has {len(rams)} sizes, but --gpus has {len(cards)}; give one for all machines, or one for each"
        raise BadParameter(message, param_hint="--ram")
    digits = len(str(len(cards)))  # nodes are sorted by name
    return [Machine(f"machine{index + 1:0{digits}}", cards[index], rams[index]) for index in range(len(cards))]


def _cards(entry: str) -> tuple[int, ...]:
    if entry.strip().lower() == _NO_CARD:
        return ()
    cards: list[int] = []
    for part in entry.split("+"):
        repeated = _REPEATED.fullmatch(part.strip().lower())
        count, size = (int(repeated[1]), repeated[2]) if repeated else (1, part)
        cards += [_size(size, "--gpus")] * count
    if len(cards) > MAX_SHARDS:
        raise BadParameter(f"a machine may have up to {MAX_SHARDS} cards, not {len(cards)}", param_hint="--gpus")
    return tuple(cards)


def _size(text: str, flag: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise BadParameter(f"{text[:40]!a} is not a size in GiB; write {_EXAMPLES[flag]}", param_hint=flag)
    size = int(Decimal(match[1]) * _UNITS[match[2] or "g"])
    if size < MIB:
        advice = f"; for a machine with no card, write {_NO_CARD}" if flag == "--gpus" else ""
        raise BadParameter(f"{match[0]} is less than 1 MiB{advice}", param_hint=flag)
    if size > _LARGEST[flag]:
        advice = "" if match[2] else f"; a size with no unit is in GiB, so for MiB write {match[1]}Mi"
        message = f"{format_bytes(size)} is above the limit of {format_bytes(_LARGEST[flag])}{advice}"
        raise BadParameter(message, param_hint=flag)
    return size
