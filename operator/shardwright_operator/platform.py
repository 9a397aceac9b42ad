"""What the loop needs of the place where members run."""

import ssl
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from shardwright.api.spec import Spec
from shardwright.api.status import Status
from shardwright.errors import ShardwrightError
from shardwright.protocol.control import Address, Assignment, Problem
from shardwright_operator.planner.inventory.nodes import Inventory
from shardwright_operator.policy.decide import Decision


class RefusedError(ShardwrightError):
    """The platform answers, and will not do a part of what was asked."""


@dataclass(frozen=True)
class Instance:
    """A member's pod or process."""

    node: str | None
    address: Address
    operator_port: int
    restarts: int = 0
    trouble: Problem | None = None
    routable: bool = True
    pid: int | None = None


@dataclass(frozen=True)
class Snapshot:
    name: str
    uid: str
    spec: Spec
    generation: int
    status: Status
    inventory: Inventory
    instances: Mapping[str, Instance]
    endpoint: str
    pods_digest: str = ""
    tls: ssl.SSLContext | None = None  # to call its members with


class Platform(Protocol):
    async def observe(self, fresh: bool) -> Snapshot:
        """With `fresh`, from no cache."""

    def planning_lock(self) -> AbstractAsyncContextManager[object]:
        """Held from a fresh look until a new plan is recorded, so that no two plans claim the same memory."""

    async def record(self, decision: Decision) -> None:
        """Store the status and tell of the events. It comes before acting, so a crash loses nothing."""

    async def apply(self, scene: Snapshot, decision: Decision, assignment: Assignment) -> None:
        """Run the gateway and the status's workers, and nothing else."""
