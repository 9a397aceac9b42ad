"""The stage `compare`: the same loads on Shardwright and on llama.cpp, in interleaved rounds.

Each figure is in the report as soon as it is measured, and a failure costs only its own cell, or its own server.
"""

import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import psutil

from benchmarks.gpu_check import servers
from benchmarks.gpu_check.devices import find_gpus
from benchmarks.gpu_check.memory import choose_meter
from benchmarks.gpu_check.models import bytes_per_token, draft_file, model_file
from benchmarks.gpu_check.rows import FIRST_REQUEST, PAIRS, SIDES, context_for, make_rows
from benchmarks.gpu_check.shapes import SHAPES
from benchmarks.gpu_check.workspace import CheckError
from shardwright_cli.commands.bench import summarize

_GIB = 2**30
_OVERHEAD_BYTES = 2 * _GIB  # a side's CUDA contexts and compute buffers
_PROBE_SECONDS = 15


def compare(workspace, report, device, options):
    if missing := [name for name in options.models if not model_file(workspace, name).exists()]:
        raise CheckError(f"{model_file(workspace, missing[0])} is missing; run the stage models")
    gpus = find_gpus(workspace.binaries, device)
    meter = choose_meter(workspace.binaries, gpus, report.new_log("memory-probe"))
    # With several cards, the unsplit sides and the first shards are all on the first.
    free_bytes = gpus[0].free_bytes if gpus else psutil.virtual_memory().available
    changes = " ".join(str(change) for change in (options.spec, options.llama_flags) if change)
    failures = 0
    for name in options.models:
        file, rows = model_file(workspace, name), make_rows(options.rows, options.prompt_tokens, options.depth)
        results = report.new_comparison(name, rounds=options.rounds, memoryMethod=meter.method, changes=changes)
        if draft := draft_file(workspace, name):
            rows = make_rows(["one", "eight"], options.prompt_tokens, options.depth)
            results["notes"].append("Both systems speculate with a draft model that was made to agree with this one.")
        else:
            results["bytesPerToken"] = bytes_per_token(SHAPES[name])

        fixed_bytes = sum(each.stat().st_size for each in (file, draft) if each) + (_OVERHEAD_BYTES if gpus else 0)
        side_bytes = fixed_bytes + SHAPES[name].kv_cache_bytes(context_for(rows))
        if side_bytes > free_bytes and "deep" in rows and len(rows) > 1:
            results["notes"].append(f'"{rows.pop("deep").title}" is left out: its KV cache does not fit.')
            side_bytes = fixed_bytes + SHAPES[name].kv_cache_bytes(context_for(rows))
        if side_bytes > free_bytes:
            needs = f"it needs {side_bytes / _GIB:.1f} GiB, but {free_bytes / _GIB:.1f} GiB are free"
            results["notes"].append(f"Left out: {needs}. Name a smaller model with --models.")
            continue
        setup = servers.Setup(
            file=file,
            binaries=workspace.binaries,
            gpus=gpus,
            context=context_for(rows),
            concurrency=max(row.requests for row in rows.values()),
            timeout=options.timeout,
            spec=options.spec,
            llama_flags=options.llama_flags,
            draft=draft,
        )
        # With a tenth to spare, since our planner plans anew if its device's free memory runs low.
        at_once = options.at_once or int(0.9 * free_bytes // side_bytes)
        for sides in group_sides(options.sides, at_once):
            failures += Comparison(name, setup, meter, report, results).run(sides, rows, options.rounds)
    if failures:
        raise CheckError(f"{failures} of the servers or measurements failed; the report lists them")
    if not any(report.comparison(name)["rows"] for name in options.models):
        raise CheckError("no model fits this device; name a smaller one with --models, or pass --small")
    return f"on {gpus[0].description if gpus else 'the CPU'}"


def group_sides(chosen, at_once):
    """Which sides are loaded together. Only those can take turns, so a pair is parted last."""
    sides = [side for side in SIDES if side in chosen]
    if at_once >= len(sides):
        return [sides]
    if at_once >= 2:
        return [group for pair in PAIRS if (group := [side for side in pair if side in sides])]
    return [[side] for side in sides]


class Comparison:
    """One model on the sides that are loaded together."""

    def __init__(self, name, setup, meter, report, results):
        self._name, self._setup, self._meter, self._report, self._results = name, setup, meter, report, results
        self._servers = {}
        self._failures = 0

    def run(self, sides, rows, rounds):
        """Returns the number of failures."""
        self._meter.reset()
        with ExitStack() as stack:
            self._start_all(stack, sides)
            self._run_row("first", FIRST_REQUEST, rounds=1)
            for key, row in rows.items():
                self._run_row(key, row, rounds)
        return self._failures

    def _start_all(self, stack, sides):
        def start(side):
            began, found = time.monotonic(), self._results["sides"][side]
            try:
                log = self._report.new_log(f"{self._name}-{side}")
                server = stack.enter_context(servers.serve(side, self._setup, log))
                found |= {"readySeconds": round(time.monotonic() - began, 1), **server.describe()}
                self._servers[side] = server
            except Exception as error:
                self._fail(found, f"{side}, start", error)
            self._note_memory(side)

        self._results["sides"] |= {side: {} for side in sides}
        with ThreadPoolExecutor(len(sides) if self._meter.allows_parallel_starts else 1) as threads:
            list(threads.map(start, sides))
        self._report.save()

    def _run_row(self, key, row, rounds):
        cells = self._results["rows"].setdefault(key, {"title": row.title, "sides": {}})["sides"]
        for number in range(rounds):
            # Every other round runs backwards, so that no side always follows the same one.
            for side in [side for side in SIDES if side in self._servers][:: -1 if number % 2 else 1]:
                cell = cells.setdefault(side, {"rounds": []})
                if "error" in cell:
                    continue
                try:
                    cell["rounds"].append(found := self._measure(self._servers[side], key, row, number))
                    print(f"{self._name}, {side}: {row.title}: {found['figure']:,.1f}", flush=True)
                except Exception as error:
                    self._fail(cell, f"{side}, {key}", error)
                    self._drop_if_dead(side)
                self._note_memory(side)
                self._report.save()

    def _measure(self, server, key, row, number):
        if number == 0 and row.measures in ("decode", "throughput") and not row.reuses_prompt:
            self._ask(server, replace(row, answer_tokens=4), f"{key} warm-up")
        if number == 0 or not row.reuses_prompt:
            server.clear_cache()
        kind = "prompt" if row.measures in ("prefill", "latency") else "stream"
        before = server.step_totals(kind)
        exchanges = self._ask(server, row, key if row.reuses_prompt else f"{key} {number}")
        server.verify()
        found = summarize(exchanges)
        steps = [
            {"seconds": seconds - earlier[0], "count": int(count - earlier[1])}
            for (seconds, count), earlier in zip(server.step_totals(kind), before, strict=True)
        ]
        return {"figure": row.figure(found), "steps": steps, "bench": found, "text": exchanges[0].text[:60]}

    def _ask(self, server, row, seed, seconds=None):
        """Both sides get the same prompts for the same seed."""
        seconds = seconds or self._setup.timeout
        try:
            exchanges = server.exchanges(seconds, timeout=seconds, **row.load(seed))
        except TimeoutError:
            raise CheckError(f"it took more than {seconds} s; on a slow device, raise --timeout") from None
        row.verify(exchanges)
        return exchanges

    def _drop_if_dead(self, side):
        """Otherwise each later row would wait for it until its time is up."""
        try:
            self._ask(self._servers[side], FIRST_REQUEST, "probe", _PROBE_SECONDS)
            self._servers[side].verify()
        except Exception as error:
            del self._servers[side]
            self._results["sides"][side]["error"] = f"its later rows were left out, because {error}"

    def _note_memory(self, side):
        server, found = self._servers.get(side), self._results["sides"][side]
        if (used := self._meter.read(side, server.pids if server else [])) and server:
            found["peakBytes"] = max(used, found.get("peakBytes", 0))

    def _fail(self, entry, what, error):
        if not isinstance(error, CheckError | RuntimeError):
            traceback.print_exception(error)
        entry["error"] = str(error) or type(error).__name__
        self._failures += 1
        print(f"{self._name}, {what}: FAILED: {entry['error']}", flush=True)
