"""Whether the speeds that workers report predict a lone request's, when they were measured under other loads.

The prediction is the sum of the shards' bytes over their speeds, with nothing for the links or the gateway.
"""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.common import decode_speed, finish, report
from tests.support import engine, models
from tests.support.clients import COUNTING
from tests.support.local import serve
from tests.support.manifests import manifest

TOKENS = 200
REPEATING = "The cat sat on the mat. " * 12  # so that drafts are proposed, and accepted
LOADS = {"one stream": (COUNTING, 1), "eight streams": (COUNTING, 8), "four streams with drafts": (REPEATING, 4)}


def predicted_speed(served, profile):
    seconds = 0
    for shard, worker in zip(served.shards(), served.worker_reports(), strict=True):
        layers = profile.layers[shard["layerStart"] : shard["layerEnd"]]
        read = sum(layer.work("Full") + 40 * layer.cache_bytes_per_token for layer in layers)
        read += profile.head["Full"] if shard["layerEnd"] == len(profile.layers) else 0
        seconds += read / worker["bytesPerSecond"]
    return 1 / seconds


def measure(folder, shard_count, load):
    prompt, streams = LOADS[load]
    spec = {"placement": {"shardCount": shard_count}, "speculation": prompt is REPEATING}
    with serve(manifest(folder, model={"maxSeqLen": 4096}, **spec)) as served, ThreadPoolExecutor(streams) as threads:
        for _ in range(2 if prompt is COUNTING else 5):
            options = {"max_tokens": TOKENS, "extra_body": {"ignore_eos": True}}
            list(threads.map(lambda _, options=options: served.complete(prompt, **options), range(streams)))
        predicted = predicted_speed(served, engine.describe(folder))
        real = median(decode_speed(served) for _ in range(5))
    figure = f"{predicted:.1f} tokens/s predicted, {real:.1f} real: {predicted / real:.2f}"
    report(f"{shard_count} shards, measured under {load}", figure, abs(predicted / real - 1) <= 0.25)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=models.SMOLLM_360)
    folder = models.download(parser.parse_args().model)
    for shard_count, load in itertools.product((1, 2), LOADS):
        measure(folder, shard_count, load)
    finish()


if __name__ == "__main__":
    main()
