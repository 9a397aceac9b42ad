"""Each worker's peak resident memory over its memoryBytes.

python -m benchmarks.memory [CONTEXT [SHARDS [MODE]]]   SmolLM2; by default 2048, 3 and Pipeline
python -m benchmarks.memory layers [NAME…]              random models of each further kind of layer
"""

import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import wide_layers
from benchmarks.common import finish, report
from shardwright.quantity import MIB
from tests.support import models
from tests.support.local import serve
from tests.support.manifests import manifest

SMALL_STORE = {"kvCache": {"hostMemory": "16Mi"}}  # so that the stores fill
CACHE_TOKENS = 65536
REQUESTS = 8
CHECKPOINTED_TOKENS = 200  # a request of this length leaves a checkpoint, and the plan counts them all


def resident(shard, field="VmHWM"):
    status = Path(f"/proc/{shard['pid']}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024


def peak(shard):
    return resident(shard) / shard["memoryBytes"]


def fill(served, tokens, echo=True):
    """To the last token, with the costliest sampling. With `echo`, every token has a logprob."""
    prompt = [100 + (index + tokens) % 1000 for index in range(tokens - 8)]
    options = {"temperature": 2, "top_p": 0.999, "presence_penalty": 1, "echo": echo, "logprobs": 20}
    answer = served.complete(prompt, max_tokens=8, extra_body={"ignore_eos": True}, timeout=900, **options)
    assert answer.usage.total_tokens == tokens


def fill_together(served, tokens, requests=REQUESTS, echo=True):
    with ThreadPoolExecutor(REQUESTS) as pool:
        list(pool.map(partial(fill, served, echo=echo), range(tokens, tokens - requests, -1)))


def measure_smollm(context=2048, count=3, mode="Pipeline"):
    for repository in (models.SMOLLM, models.SMOLLM_360):
        for precision in ("Full", "Int8", "Int4"):
            spec = {"placement": {"shardCount": count}, "quantization": {"preferred": precision}}
            spec |= {"parallelism": {"mode": mode}} | SMALL_STORE
            with serve(manifest(models.download(repository), model={"maxSeqLen": context}, **spec)) as served:
                shards = served.shards()
                loaded = list(map(peak, shards))
                fill(served, context)
                fill_together(served, context // REQUESTS)
                full = list(map(peak, shards))
            figure = "; ".join(f"{a:.2f} loaded, {b:.2f} full" for a, b in zip(loaded, full, strict=True))
            report(f"{repository.partition('/')[2]} at {precision}", figure, all(0.8 <= share <= 1 for share in full))


def serve_wide(folder, context, cache_tokens=CACHE_TOKENS, cache="Full", shards=2):
    spec = {"placement": {"shardCount": shards}, "quantization": {"cache": cache}, "cacheTokens": cache_tokens}
    return serve(manifest(folder, model={"maxSeqLen": context}, maxConcurrency=REQUESTS, **spec, **SMALL_STORE))


def measure_layers(name, folder, context):
    with serve_wide(folder, context) as served:
        fill(served, context)
        requests = max(served.status()["plan"].get("checkpoints", 0), REQUESTS)
        fill_together(served, CHECKPOINTED_TOKENS + requests, requests, echo=False)
        shards = served.shards()
        shares = list(map(peak, shards))
        figures = [f"{resident(shard) / MIB:.0f} of {shard['memoryBytes'] / MIB:.0f} MiB" for shard in shards]
    figure = "; ".join(f"{text}, {share:.2f}" for text, share in zip(figures, shares, strict=True))
    report(f"{name}, {context} tokens", figure, max(shares) <= 1)


def measure_latent_cache(folder, settings):
    """Compares workers whose KV caches differ in size, and in nothing else."""
    values = settings["kv_lora_rank"] + settings["qk_rope_head_dim"]
    for cache, expected in (("Full", 2 * values), ("Int8", values * 34 // 32)):
        sizes = []
        for cache_tokens in (CACHE_TOKENS, 3 * CACHE_TOKENS):
            with serve_wide(folder, 256, cache_tokens, cache, shards=1) as served:
                fill(served, 256)
                sizes.append(resident(served.shards()[0], "VmRSS"))
        found = (sizes[1] - sizes[0]) / (2 * CACHE_TOKENS * settings["num_hidden_layers"])
        figure = f"{found:.0f} bytes, for {expected}"
        report(f"A token in a layer's latent cache at {cache}", figure, abs(found / expected - 1) < 0.03)


def measure_wide_models(names):
    for name, (settings, context) in wide_layers.MODELS.items():
        if names and not any(part in name for part in names):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            folder = wide_layers.write(Path(scratch), settings)
            measure_layers(name, folder, context)
            if settings is wide_layers.LONG_LATENT:
                measure_latent_cache(folder, settings)


if __name__ == "__main__":
    if sys.argv[1:2] == ["layers"]:
        measure_wide_models(sys.argv[2:])
    else:
        measure_smollm(*map(int, sys.argv[1:3]), *sys.argv[3:])
    finish()
