"""`shardwright run`."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn

from shardwright.api.manifest import Manifest
from shardwright.errors import NoFitError, ShardwrightError
from shardwright.protocol.control import GatewayReport, WorkerReport, is_gateway
from shardwright.protocol.local_gpus import LocalGpus
from shardwright.quantity import format_bytes
from shardwright_cli.client.endpoint import Endpoint, read_url
from shardwright_cli.inputs import ClusterObjects, read_cluster_objects, read_local_manifest
from shardwright_cli.keys import guarded
from shardwright_cli.render import tables, terminal
from shardwright_cli.render.answers import ShownAnswer
from shardwright_operator.local.gpus import find_cards, gpu_fleet
from shardwright_operator.local.machine import free_memory, local_nodes, member_environment
from shardwright_operator.local.platform import LocalPlatform
from shardwright_operator.planner.inventory.nodes import Inventory
from shardwright_operator.policy.decide import Decision
from shardwright_operator.policy.observation import ProbeResult
from shardwright_operator.reconciler import Reconciler

_PROMPT_TOKENS = 512


@dataclass(frozen=True)
class _Devices:
    inventory: Callable[[], Inventory]
    notes: Sequence[str] = ()  # which they are and why, shown above the first plan
    has_cards: bool = False  # whether they are this machine's own GPUs


def run_locally(path: str, port: int, prompt: str | None, nodes: str | None, keys: str | None, verbose: bool) -> None:
    given = read_local_manifest(path)
    if given.spec.replicas == 0 and not given.spec.idle_seconds:
        raise ShardwrightError("spec.replicas is 0, so there is nothing to run; set it to 1, or set spec.idleSeconds")
    is_private = prompt is not None and (not port or given.spec.api_key_secret_ref is not None)
    with guarded(given, keys, is_private) as (manifest, key), suppress(asyncio.CancelledError):

        def run_on(devices: _Devices) -> None:
            asyncio.run(_run(manifest, devices, port, prompt, key, verbose))

        if nodes:
            run_on(_Devices(_inventory_reader(manifest, nodes)))
        else:
            _run_on_this_machine(manifest, run_on)


def _run_on_this_machine(manifest: Manifest, run_on: Callable[[_Devices], None]) -> None:
    """On its GPUs, or on its CPU if it has none or they have no room for the model."""

    def cpu(why: str | None) -> _Devices:
        return _Devices(_inventory_reader(manifest, None), [f"Using the CPU: {why}"])

    spec = manifest.spec
    cards = find_cards(member_environment(spec)) if spec.use_gpu else LocalGpus(why_none="spec.useGpu is false")
    if not cards.found:
        run_on(cpu(cards.why_none))
        return
    inventory = gpu_fleet(spec, cards.found, free_memory())
    notes = [
        f"Using {card.name}: {card.description}, with {format_bytes(card.free_bytes)} free" for card in cards.found
    ]
    try:
        run_on(_Devices(lambda: inventory, notes, has_cards=True))
    except NoFitError as on_gpu:
        try:
            run_on(cpu(f"on the GPU, {on_gpu}"))
        except NoFitError as on_cpu:
            raise NoFitError(f"on the GPU, {on_gpu}. On the CPU, {on_cpu}") from None


def _inventory_reader(manifest: Manifest, path: str | None) -> Callable[[], Inventory]:
    """A nodes file is read again when it changes, so that joins and cordons can be tried out."""
    inventory = (read_cluster_objects(path) if path else ClusterObjects(local_nodes(manifest.spec), [], [])).inventory(
        manifest
    )
    seen = None

    def current() -> Inventory:
        nonlocal inventory, seen
        if path and os.path.isfile(path) and seen != (modified := os.stat(path).st_mtime_ns):
            seen = modified
            try:
                inventory = read_cluster_objects(path).inventory(manifest)
            except ShardwrightError as error:
                print(terminal.plain(f"keeping the nodes as they were: {error}"), file=sys.stderr)
        return inventory

    return current


async def _run(
    manifest: Manifest, devices: _Devices, port: int, prompt: str | None, key: str | None, verbose: bool
) -> None:
    output, notes = terminal.console(), terminal.console(stderr=True)
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(binary_units=True),
        console=notes,
        transient=True,
        redirect_stdout=output.is_terminal,
        disable=not notes.is_terminal,
    )
    shown: set[int] = set()

    def tell(decision: Decision) -> None:
        plan = decision.status.plan
        is_first_plan = plan is not None and not shown
        if plan and is_first_plan:
            shown.add(plan.epoch)
            console = notes if progress.live.is_started and output.is_terminal else output
            for note in devices.notes:
                console.print(note, soft_wrap=True)
            tables.print_plan(console, plan)
        for event in decision.events:
            is_in_table = event.reason == "Planned" and is_first_plan
            ends_start = decision.status.holds("Stalled") and not started.is_set()
            if not (is_in_table or ends_start or (event.reason in ("Serving", "Asleep") and not started.is_set())):
                notes.print(f"{event.reason}: {event.message}", style="yellow" * event.warning or None, soft_wrap=True)

    started, me = asyncio.Event(), asyncio.current_task()
    assert me is not None
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, me.cancel)
    with closing(LocalPlatform(manifest, devices.inventory, port, tell, verbose, devices.has_cards)) as platform:
        loop = Reconciler(platform)
        platform.on_change = loop.wake
        running = asyncio.create_task(loop.run())
        try:
            with progress:
                await _until_ready(platform, loop, progress)
            started.set()
            if prompt is not None:
                await _answer(platform.endpoint, key, prompt)
                return
            output.print(f"Serving {manifest.name} at {platform.endpoint} (Ctrl-C stops it)", soft_wrap=True)
            await running
        finally:
            running.cancel()
            await asyncio.wait([running])


async def _until_ready(platform: LocalPlatform, loop: Reconciler, progress: Progress) -> None:
    reading = progress.add_task("reading the model's headers", total=None)
    bars: dict[str, TaskID] = {}
    while not (status := platform.status).holds("Ready") or _has_unready_gateway(loop.probes, bool(status.asleep)):
        if (stalled := status.condition("Stalled")) and stalled.status == "True" and not status.holds("Ready"):
            raise (NoFitError if stalled.reason == NoFitError.reason else ShardwrightError)(stalled.message)
        for shard in status.plan.shards if status.plan else []:
            progress.update(reading, visible=False)
            if shard.worker not in bars:
                bars[shard.worker] = progress.add_task(f"layers {shard.span}", total=None)
            probe = loop.probes.get(shard.worker)
            if probe and isinstance(report := probe.report, WorkerReport) and report.total_bytes:
                progress.update(bars[shard.worker], completed=report.loaded_bytes, total=report.total_bytes)
        await asyncio.sleep(0.05)


def _has_unready_gateway(probes: Mapping[str, ProbeResult], is_asleep: bool) -> bool:
    """One makes the model Ready, but any of them may take the first connection. One that crashes is not waited for."""
    reports = [each.report for name, each in probes.items() if is_gateway(name) and not each.crashes]
    return not all(
        isinstance(report, GatewayReport) and report.profile and (is_asleep or report.serving) for report in reports
    )


async def _answer(endpoint: str, key: str | None, prompt: str) -> None:
    messages = [{"role": "user", "content": prompt.encode(errors="replace").decode()}]
    body = {"messages": messages, "temperature": 0, "max_tokens": _PROMPT_TOKENS}
    await Endpoint(read_url(endpoint), key, "the gateway").chat(body, (answer := ShownAnswer()).hear)
    answer.end()
