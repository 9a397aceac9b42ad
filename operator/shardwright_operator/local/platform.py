"""The platform of `shardwright run`: processes in place of pods, and status in memory."""

import asyncio
import socket
import uuid
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from shardwright.api.manifest import Manifest
from shardwright.api.status import Status
from shardwright.errors import ShardwrightError
from shardwright.protocol.control import GATEWAY, OTHER_GATEWAY, Assignment
from shardwright.runtime import logs
from shardwright.runtime.tls import WORKER
from shardwright_operator.local.certificate_folder import CertificateFolder
from shardwright_operator.local.gpus import card_environment
from shardwright_operator.local.machine import member_environment
from shardwright_operator.local.processes import HOST, Child
from shardwright_operator.planner.inventory.nodes import Inventory
from shardwright_operator.platform import Snapshot
from shardwright_operator.policy.decide import Decision


class LocalPlatform:
    def __init__(
        self,
        manifest: Manifest,
        inventory: Callable[[], Inventory],
        port: int,
        tell: Callable[[Decision], None],
        verbose: bool,
        has_cards: bool = False,
    ) -> None:
        """`has_cards` says that the fleet's pools are this machine's own GPUs, and not those of a nodes file."""
        environment = member_environment(manifest.spec)
        logs.LogOptions.read(environment)  # so that a wrong value is told once, and not by members that crash
        verbose = verbose or any(environment.get(name) for name in (logs.FORMAT_VARIABLE, logs.LEVEL_VARIABLE))
        self._uid = str(uuid.uuid4())
        self._keys = CertificateFolder(self._uid, environment)
        try:
            self._listener = socket.create_server((HOST, port), backlog=1024)
        except OSError as error:
            self._keys.close()
            cause = (error.strerror or "").partition(" (")[0]
            raise ShardwrightError(f"cannot listen on {HOST}:{port}: {cause}; choose another with --port") from None
        self.endpoint = f"http://{HOST}:{self._listener.getsockname()[1]}/v1"
        self.status = Status()
        self.on_change: Callable[[], None] = lambda: None
        self._manifest, self._fleet, self._tell, self._verbose = manifest, inventory, tell, verbose
        self._has_cards = has_cards
        self._lock = asyncio.Lock()
        self._children: dict[str, Child] = {}
        self._flags = ["--cluster", self._uid, "--log-level", "INFO" if verbose else "WARNING"]
        self._flags += [] if manifest.spec.encryption else ["--plain-links"]

    async def observe(self, fresh: bool) -> Snapshot:
        nodes = {suspect.worker: suspect.node for suspect in self.status.suspects}
        nodes |= {shard.worker: shard.node for plan in self.status.plans for shard in plan.shards}
        instances = {name: child.instance(nodes.get(name, GATEWAY)) for name, child in self._children.items()}
        name, spec, tls = self._manifest.name, self._manifest.spec, self._keys.operator_context()
        return Snapshot(name, self._uid, spec, 1, self.status, self._fleet(), instances, self.endpoint, tls=tls)

    def planning_lock(self) -> AbstractAsyncContextManager[object]:
        return self._lock

    async def record(self, decision: Decision) -> None:
        self.status = decision.status
        self._tell(decision)

    async def apply(self, scene: Snapshot, decision: Decision, assignment: Assignment) -> None:
        gateways = [GATEWAY, *(f"{OTHER_GATEWAY}{number + 1}" for number in range(1, scene.spec.gateways))]
        wanted = [*gateways, *decision.status.workers]
        for name in self._children.keys() - set(wanted):
            self._children.pop(name).stop()
        for name in self._children.keys() & set(decision.restart):
            self._children[name].restart()
        for name in (name for name in wanted if name not in self._children):
            role = GATEWAY if name in gateways else WORKER
            self._children[name] = Child(
                f"shardwright_{role}",
                [*self._flags, "--name", GATEWAY if name in gateways else name, "--tls", str(self._keys.of(role))],
                self._environment(name, decision.status),
                self.on_change,
                self._listener if name in gateways else None,
                self._verbose,
            )
            self.on_change()

    def _environment(self, member: str, status: Status) -> dict[str, str]:
        environment = member_environment(self._manifest.spec)
        resources = {suspect.worker: suspect.resource for suspect in status.suspects}
        resources |= {shard.worker: shard.resource for plan in status.plans for shard in plan.shards}
        if self._has_cards and member in resources:
            environment |= card_environment(resources[member], environment)
        return environment

    def close(self) -> None:
        while self._children:
            self._children.popitem()[1].stop()
        self._listener.close()
        self._keys.close()
