"""Starting each side of the comparison on one file, with settings that differ from its defaults only in capacity."""

import re
import shlex
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_check.devices import Gpu
from benchmarks.gpu_check.workspace import CheckError, cores
from benchmarks.rivals import Server, free_port, is_healthy, llama_server, started
from tests.support.clients import Client, eventually
from tests.support.local import COMMAND, Member
from tests.support.manifests import manifest, save


@dataclass(frozen=True)
class Setup:
    file: Path
    binaries: Path
    gpus: list[Gpu]
    context: int
    concurrency: int
    timeout: int
    spec: dict  # more of our manifest's spec
    llama_flags: str
    draft: Path | None


class OurServer(Server):
    def __init__(self, url):
        self._client = Client(url)
        eventually(lambda: all({"pid", "device"} <= shard.keys() for shard in self._client.shards()), 30)
        self._plan, self._shards = self._client.status()["plan"], self._client.shards()
        super().__init__(url, [shard["pid"] for shard in self._shards])
        self._workers = [Member(pid) for pid in self.pids]
        self._metrics = [Client(f"http://127.0.0.1:{worker.control_port}").http for worker in self._workers]

    def describe(self):
        shards = [f"layers {s['layerStart']}-{s['layerEnd']} at {s['weights']} on {s['device']}" for s in self._shards]
        planned = sum(shard["memoryBytes"] for shard in self._shards)
        return {"runsOn": "; ".join(shards), "plannedBytes": planned, "plan": self._plan}

    def is_on_gpu(self):
        return all(worker.report().get("onGpu") for worker in self._workers)

    def clear_cache(self):
        """Nothing to do: a request attends over its own cells, whatever else the cache keeps."""

    def step_totals(self, kind):
        """For each shard, the seconds that its steps of this kind have taken so far, and their number."""
        pattern = rf'^shardwright_step_seconds_(sum|count){{kind="{kind}"}} (.+)'
        totals = [dict(re.findall(pattern, http.get("/metrics").text, re.MULTILINE)) for http in self._metrics]
        return [(float(total["sum"]), float(total["count"])) for total in totals]

    def verify(self):
        """A worker that crashes is replaced and its requests are resumed, which would only look slow."""
        if [shard.get("pid") for shard in self._client.shards()] != self.pids:
            raise CheckError("a worker was restarted, or the plan changed; the logs say why")


class LlamaServer(Server):
    def __init__(self, server, runs_on, flags, slots):
        super().__init__(server.url, server.pids)
        self._description = {"runsOn": runs_on, "flags": shlex.join(map(str, flags))}
        self._http, self._slots = Client(server.url).http, slots

    def describe(self):
        return self._description

    def clear_cache(self):
        """In a unified KV cache, attention also covers the cells that idle slots keep, which would slow later rows."""
        for slot in range(self._slots):
            self._http.post(f"/slots/{slot}", params={"action": "erase"}, timeout=10).raise_for_status()

    def step_totals(self, kind):
        return []

    def verify(self):
        """Nothing to do: a crash fails its requests."""


def serve(side, setup, log):
    start, shards = {"ours-1": (_ours, 1), "ours-2": (_ours, 2), "llama": (_llama, 1), "rpc": (_llama, 2)}[side]
    return start(setup, shards, log)


@contextmanager
def _ours(setup, shards, log):
    spec = {
        "shards": [{"node": f"node-{number}"} for number in range(shards)],
        "useGpu": bool(setup.gpus),
        "maxConcurrency": setup.concurrency,
        # The planner must not make room by requantizing, or the two sides would run different weights.
        "quantization": {"minimum": "Full"},
        "placement": {"headroomPercent": 2},
    }
    model = {"maxSeqLen": setup.context} | ({"draft": {"source": setup.draft.as_uri()}} if setup.draft else {})
    body = manifest(setup.file, model=model, **spec | setup.spec)
    port = free_port()
    command = [COMMAND, "run", save(log.with_suffix(".yaml"), body), "--port", port, "--verbose"]
    url = f"http://127.0.0.1:{port}"
    with started(command, log, lambda: is_healthy(url), setup.timeout):
        server = OurServer(url)
        if setup.gpus and not server.is_on_gpu():
            raise CheckError(f"OUR SHARDS ARE NOT ON THE GPU: {server.describe()['runsOn']}; the logs say why")
        yield server


@contextmanager
def _llama(setup, shards, log):
    cards = [setup.gpus[number % len(setup.gpus)] for number in range(shards)] if setup.gpus else []
    # Unified, so that one request can have the whole cache, as with us. Saving idle slots to RAM would only cost time.
    flags = ["--ctx-size", setup.context, "--parallel", setup.concurrency, "--kv-unified", "--cache-ram", 0]
    flags += ["--fit", "off", "--gpu-layers", 999]
    rpc_flags = []
    if shards == 1:
        flags += ["--device", cards[0].name if cards else "none"]
    else:
        flags += ["--device", "RPC0,RPC1", "--tensor-split", "1,1"]
        rpc_flags = [["--device", card.name] for card in cards] or [["--device", "CPU", "--threads", cores()]] * shards
    if setup.draft:
        flags += ["--spec-type", "draft-simple", "--model-draft", setup.draft, "--gpu-layers-draft", 999]
        flags += ["--device-draft", cards[0].name if cards else "none"]
    flags += shlex.split(setup.llama_flags)
    files = ["--model", setup.file, "--slot-save-path", log.parent]  # without that path it will not erase a slot
    runs_on = "; ".join(f"{card.name} ({card.description})" for card in cards) or "CPU"
    with llama_server(setup.binaries, [*files, *flags], rpc_flags, log, setup.timeout) as server:
        yield LlamaServer(server, runs_on, flags, setup.concurrency)
