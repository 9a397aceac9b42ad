"""A check of the plans that published models get from a manifest that names only the source.

    python -m benchmarks.published [--command] FOLDER [NAME…]

FOLDER has `configs/` with config.json files, and `gguf/` with a JSON file for each GGUF header: its `keys`, and its
`tensors` as name, shape and type. Each is named after its model. With NAMEs, only the models whose names contain one
are planned, and what gave way is printed in full. With --command, each model goes through `shardwright plan` instead,
once, for machines on which any of them fits.

Whether a model fits is asked with the spec's fields pinned, so the answer does not depend on the order of giving way.
"""

import json
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import product
from pathlib import Path

from benchmarks import sparse_models
from benchmarks.common import finish, report
from shardwright.api.manifest import parse_spec
from shardwright.api.plan import CPU, ModelRef
from shardwright.api.spec import Precision
from shardwright.errors import ModelError, NoFitError, UnsupportedModelError
from shardwright.model.registry import from_config
from shardwright.quantity import format_bytes
from shardwright_cli.machines import read_machines
from shardwright_gateway.model import load_model
from shardwright_operator.planner.explain.estimate import estimate
from shardwright_operator.planner.inventory.nodes import read_inventory
from shardwright_operator.planner.planner import make_plan
from shardwright_operator.planner.request import PlanRequest
from tests.support.local import shardwright

SETUPS = [("24,24", "64"), ("24,16,12,8", "64"), ("24", "128")]  # as --gpus and --ram
LARGE_SETUP = ("--gpus", "141,141,141,141", "--ram", "512")
WELL_KNOWN = {  # the rows of the table in docs/models.md
    "Phi-3.5-mini, Q4_K_M": "Phi-3.5-mini, Q4_K_M",
    "Mistral-Small-24B, Q8_0": "Mistral Small 24B, Q8_0",
    "google_gemma-3-27b-it-qat-Q4_K_M, Q4_K_M": "Gemma 3 27B, Q4_K_M",
    "Qwen3-Coder-30B-A3B, Q4_K_M": "Qwen3-Coder-30B-A3B, Q4_K_M",
    "Qwen3-32B-UD-Q4_K_XL, Q4_K_M": "Qwen3-32B, Q4_K_M",
    "Llama-3.x-70B, Q4_K_M": "Llama 3.x 70B, Q4_K_M",
    "gpt-oss-120b, safetensors": "gpt-oss-120b, MXFP4",
    "Qwen3-235B-A22B-128K-Q4_K_M, Q4_K_M": "Qwen3-235B-A22B, Q4_K_M",
}
REFUSED = "Refused, although it fits at 4,096 tokens"
REQUANTIZED = "Requantized, although it fits as stored at 8,192 tokens"
OVER_BUDGET = "Over the budget of a device or of a node's RAM"


def write_models(published, names, scratch):
    """Yield each model's name, whether it is stored quantized, and its path."""
    files = [*sorted(published.glob("gguf/*.json")), *sorted(published.glob("configs/*.json"))]
    for file in files:
        if names and not any(name in file.stem for name in names):
            continue
        data = json.loads(file.read_text())
        if file.parent.name == "gguf":
            for label, kind in (("Q4_K_M", None), ("Q8_0", "Q8_0")):
                path = sparse_models.write_gguf(data, scratch / f"{file.stem}-{label}.gguf", kind)
                yield f"{file.stem}, {label}", True, path
            continue
        try:
            from_config(file.stem, data)
            has_tensors = True
        except ModelError as error:  # some settings are in tensors, but transformers may not know what we do not
            has_tensors = not isinstance(error, UnsupportedModelError)
        path = sparse_models.write_safetensors(data, scratch / file.stem, has_tensors)
        yield f"{file.stem}, safetensors", "quantization_config" in data, path


def supported_models(published, names, scratch):
    """Yield each model's name, whether it is stored quantized, and what the gateway reads of it."""
    for name, is_quantized, path in write_models(published, names, scratch):
        try:
            yield name, is_quantized, load_model(ModelRef(source=f"file://{path}"))
        except ModelError as error:
            print(f"{name} is not supported: {str(error).replace(f'file://{scratch}/', '').partition(';')[0]}")


def check_command(published, names, scratch):
    """Give each model to `shardwright plan`, which must print a plan or one error."""
    outcomes = defaultdict(Counter)
    for name, _, path in write_models(published, names, scratch):
        if name.endswith("Q8_0"):
            continue
        done = shardwright("plan", f"file://{path}", *LARGE_SETUP, "-o", "json")
        if done.returncode == 0:
            outcome, details = "planned", f"context {json.loads(done.stdout)['maxSeqLen']}"
        else:
            outcome = "refused" if done.stderr.startswith("error: ") and "Traceback" not in done.stderr else "crashed"
            details = " ".join(done.stderr.replace(f"file://{scratch}/", "").split())[:200]
        print(f"{name}: {outcome}: {details}", flush=True)
        outcomes["GGUF headers" if path.is_file() else "Configs"][outcome] += 1
    for kind, counts in outcomes.items():
        report(kind, ", ".join(f"{count} {outcome}" for outcome, count in counts.items()), not counts["crashed"])


def request_for(model, machines, context=0, **fields):
    spec = parse_spec({"model": {"source": model.ref.source, "maxSeqLen": context}, **fields})
    inventory = read_inventory([machine.node(spec) for machine in machines], {}, spec)
    return PlanRequest(spec, model.ref, model.profile, inventory)


def pinned_plans(model, machines, context, weights):
    """Yield the plans that fit with this context and these weights, on the cards, the CPUs or both."""
    context = min(context, model.profile.max_seq_len)
    every_device = sum(len(machine.cards) + 1 for machine in machines)
    devices = [(True, None), (True, every_device), (False, None)]
    for (use_gpu, shards), cache, experts in product(devices, ("Int8", "Full"), ("Auto", "Never")):
        quantization = {"preferred": weights, "minimum": weights, "cache": cache}
        placement = {"expertsInRam": experts, "shardCount": shards}
        fields = {"quantization": quantization, "placement": placement, "useGpu": use_gpu}
        with suppress(NoFitError):
            yield make_plan(request_for(model, machines, context, cacheTokens=context, **fields))


def cpu_layers(plan):
    return sum(len(shard.layers) for shard in plan.shards if shard.resource == CPU)


def faults_of(plan, model, is_quantized, machines):
    if plan is None:
        if any(pinned_plans(model, machines, 4096, "Int4")):
            yield REFUSED
        return
    # Layers go to CPUs only after the weights have given way, so a fit that needs CPUs does not count.
    as_stored = (pinned for pinned in pinned_plans(model, machines, 8192, "Full") if not cpu_layers(pinned))
    if is_quantized and plan.precision is not Precision.FULL and any(as_stored):
        yield REQUANTIZED
    for machine in machines:
        shards = [shard for shard in plan.shards if shard.node == machine.name]
        on_cards = [shard.memory_bytes for shard in shards if shard.resource != CPU]
        ram = sum(shard.memory_bytes if shard.resource == CPU else shard.host_memory_bytes for shard in shards)
        if sum(on_cards) > 0.9 * sum(machine.cards) or ram > machine.ram:
            yield OVER_BUDGET


def describe(request, plan):
    parts = [f"context {plan.max_seq_len}", f"cache {plan.cache_tokens} {plan.cache_precision}"]
    parts.append("+".join(f"{len(shard.layers)} {shard.weights}" for shard in plan.shards))
    if in_ram := sum(shard.experts_in_ram or 0 for shard in plan.shards):
        parts.append(f"experts of {in_ram} layers in RAM")
    if on_cpus := cpu_layers(plan):
        parts.append(f"{on_cpus} layers on CPUs")
    expected = estimate(request, plan)
    parts.append(f"{expected.decode_tokens_per_second:.1f} and {expected.prompt_tokens_per_second:.0f} tokens/s")
    return ", ".join([*parts, f"fetches {format_bytes(sum(expected.fetch_bytes.values()))}"])


def table_cell(request, plan):
    if plan is None:
        return "Refused"
    parts = [f"{plan.max_seq_len:,}"]
    if plan.cache_precision is not Precision.FULL:
        parts.append(f"{plan.cache_precision} cache")
    if plan.precision is not Precision.FULL:
        parts.append(f"{plan.precision} weights")
    if any(shard.experts_in_ram for shard in plan.shards):
        parts.append("experts in RAM")
    if on_cpus := cpu_layers(plan):
        parts.append(f"{on_cpus} layers on the CPU")
    return f"{', '.join(parts)}; {float(f'{estimate(request, plan).decode_tokens_per_second:.2g}'):g}/s"


def check_plans(published, names, scratch):
    faults = defaultdict(list)
    cells = defaultdict(list)
    outcomes = []
    for name, is_quantized, model in supported_models(published, names, scratch):
        print(name)
        for gpus, ram in SETUPS:
            machines = read_machines(gpus, ram)
            request = request_for(model, machines)
            try:
                plan = make_plan(request)
                lines = [describe(request, plan), *(map(str, plan.concessions or []) if names else [])]
            except NoFitError as error:
                plan, lines = None, [f"refused: {error}"]
            print(f"  {gpus:<11}", f"\n{'':<16}".join(lines), flush=True)
            cells[name].append(table_cell(request, plan))
            outcomes.append(plan is not None)
            for fault in faults_of(plan, model, is_quantized, machines):
                faults[fault].append(f"{name} on {gpus}")
    for name in filter(cells.get, WELL_KNOWN):
        print(f"| {WELL_KNOWN[name]} | {' | '.join(cells[name])} |")
    counts = f"{len(outcomes) // len(SETUPS)}, {sum(outcomes)} and {outcomes.count(False)}"
    report("Model files, plans and refusals", counts, bool(outcomes))
    for fault in (REFUSED, REQUANTIZED, OVER_BUDGET):
        report(fault, "; ".join(faults[fault]) or "none", not faults[fault])


def main():
    arguments = [argument for argument in sys.argv[1:] if argument != "--command"]
    if not arguments:
        sys.exit(__doc__)
    check = check_command if "--command" in sys.argv else check_plans
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(arguments[0]), arguments[1:], Path(scratch))
    finish()


if __name__ == "__main__":
    main()
