"""Two shards against llama.cpp, on the CPU, with random weights in the shapes of real models at Q4_K_M.

Arguments: the work folder of `tools/gpu-check build --device cpu`, and then any of the parts.
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.common import finish, pin, read_speed, report
from benchmarks.gpu_check.models import bytes_per_token, model_file, write_models
from benchmarks.gpu_check.rows import make_rows
from benchmarks.gpu_check.servers import LlamaServer
from benchmarks.gpu_check.shapes import SHAPES
from benchmarks.gpu_check.workspace import Workspace
from benchmarks.rivals import Server, llama_server
from shardwright_cli.commands.bench import summarize
from tests.support.local import serve
from tests.support.manifests import manifest

DENSE, EXPERTS = "qwen3-4b", "qwen3-30b-a3b-slice"
ROUNDS = 3
DEPTH = 8000
CORES = sorted(os.sched_getaffinity(0))
ROWS = make_rows(["one", "eight", "prompt"], 512, DEPTH)
ROWS["one"] = replace(ROWS["one"], answer_tokens=64)
# llama.cpp's repacked weights are faster for a few tokens, and its plain ones for many. RPC servers never repack.
UNSPLIT_SETTINGS = {"repacked": [], "not repacked": ["--no-repack"]}


class OurServer(Server):
    """Nothing has to be cleared between rounds, since each has new prompts."""

    def clear_cache(self):
        pass


@contextmanager
def ours(file, env=None):
    """Default settings, apart from the two shards and speculative decoding."""
    body = manifest(file, shards=[{"node": "node-0"}, {"node": "node-1"}], speculation=False)
    with serve(body, env=env, start_seconds=600) as served:
        assert {shard["weights"] for shard in served.shards()} == {"Full"}
        yield OurServer(served.url, [shard["pid"] for shard in served.shards()])


@contextmanager
def peer(workspace, file, flags, rpc_threads=0, context=4096, slots=8):
    logs = workspace.work / "logs"
    logs.mkdir(exist_ok=True)
    flags = ["--model", file, "--ctx-size", context, "--parallel", slots, "--cache-ram", 0, "--fit", "off", *flags]
    flags += ["--kv-unified", "--slot-save-path", logs]
    flags += ["--device", "RPC0,RPC1", "--tensor-split", "1,1"] if rpc_threads else []
    rpc_flags = [["--device", "CPU", "--threads", rpc_threads]] * 2 if rpc_threads else []
    with llama_server(workspace.binaries, flags, rpc_flags, logs / "llama.log", 600) as server:
        yield LlamaServer(server, "CPU", flags, slots)


def measure(server, row, seed):
    if not row.reuses_prompt:
        server.clear_cache()
    exchanges = server.exchanges(timeout=3600, **row.load(seed))
    row.verify(exchanges)
    return row.figure(summarize(exchanges))


def compare(title, us, baselines, rows=ROWS):
    """`baselines` has each one's servers by their settings, and its least ratios.

    The first round runs every setting, and the later ones only the fastest.
    """
    servers = [us, *(server for settings, _ in baselines.values() for server in settings.values())]
    for server in servers:
        measure(server, replace(ROWS["eight"], prompt_tokens=8, answer_tokens=4), "warm-up")
    for column, (key, row) in enumerate(rows.items()):
        seeds = [key if row.reuses_prompt else f"{key} {number}" for number in range(ROUNDS)]
        found = {id(server): [measure(server, row, seeds[0])] for server in servers}
        best = {name: max(each, key=lambda s, e=each: found[id(e[s])]) for name, (each, _) in baselines.items()}
        rivals = [us, *(baselines[name][0][setting] for name, setting in best.items())]
        for seed in seeds[1:]:
            rivals.reverse()  # so that no side always follows the same one
            for server in rivals:
                found[id(server)].append(measure(server, row, seed))
        for name, (settings, least) in baselines.items():
            theirs = found[id(settings[best[name]])]
            ratios = sorted(a / b for a, b in zip(found[id(us)], theirs, strict=True))
            figure = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}; "
            figure += f"{median(found[id(us)]):.1f} and {median(theirs):.1f} tokens/s, {best[name]})"
            report(f"{title}, over {name}: {row.title.rpartition(',')[0]}", figure, median(ratios) >= least[column])


def report_bandwidth(title, model, us, cores):
    """In pairs too, since other machines on the same host change what memory gives."""
    size = bytes_per_token(SHAPES[model])
    pairs = [(measure(us, ROWS["one"], f"limit {number}"), read_speed(size, cores)) for number in range(ROUNDS)]
    share, limit = median(speed * size / limit for speed, limit in pairs), median(limit for _, limit in pairs)
    report(f"{title}: decode, as a share of {limit / 1e9:.0f} GB/s", f"{share:.2f}")


def shared_cores(workspace, model, over_rpc, over_unsplit):
    file, title = model_file(workspace, model), f"{model}, shared cores"
    with ExitStack() as stack:
        us = stack.enter_context(ours(file))
        # An idle thread of llama-server would spin beside the RPC servers.
        rpc = {f"{len(CORES)} threads": stack.enter_context(peer(workspace, file, ["--threads", 1], len(CORES)))}
        unsplit = {name: stack.enter_context(peer(workspace, file, flags)) for name, flags in UNSPLIT_SETTINGS.items()}
        compare(title, us, {"RPC": (rpc, over_rpc), "unsplit": (unsplit, over_unsplit)})
        report_bandwidth(title, model, us, len(CORES))


def apart(workspace):
    file, title = model_file(workspace, DENSE), f"{DENSE}, a core each"
    with ours(file, {"SHARDWRIGHT_THREADS": "1"}) as us, peer(workspace, file, ["--threads", 1], 1) as rpc:
        pin(us.pids)
        pin(rpc.pids)
        compare(title, us, {"RPC": ({"1 thread": rpc}, (1.1, 2.5, 1.6))})
        report_bandwidth(title, DENSE, us, 1)  # one request keeps one shard busy at a time


def dense(workspace):
    shared_cores(workspace, DENSE, (1.1, 1.7, 1.0), (0.97, 1.2, 1.1))


def experts(workspace):
    shared_cores(workspace, EXPERTS, (1.3, 1.3, 1.0), (0.95, 1.0, 1.1))


def deep(workspace, model):
    file, row = model_file(workspace, model), replace(make_rows(["deep"], 0, DEPTH)["deep"], answer_tokens=32)
    with ExitStack() as stack:
        us = stack.enter_context(ours(file))
        # Either kind of attention may be llama.cpp's faster one at this depth.
        unsplit = {
            f"flash attention {flash}": stack.enter_context(
                peer(workspace, file, ["--no-repack", "--flash-attn", flash], context=8192, slots=1)
            )
            for flash in ("on", "off")
        }
        compare(model, us, {"unsplit": (unsplit, (1.0,))}, {"deep": row})


PARTS = {part.__name__: part for part in (apart, dense, experts)}
PARTS |= {"deep-dense": partial(deep, model=DENSE), "deep-experts": partial(deep, model=EXPERTS)}


def main(folder, *chosen):
    if unknown := set(chosen) - set(PARTS):
        sys.exit(f"unknown: {', '.join(unknown)}. The parts are {', '.join(PARTS)}")
    workspace = Workspace(Path(folder, "gathered"), Path(folder).absolute())
    os.environ["SHARDWRIGHT_GGML"] = str(workspace.binaries)
    write_models(workspace, [DENSE, EXPERTS])
    for name in chosen or PARTS:
        PARTS[name](workspace)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
