"""What splitting costs: three local shards against one, through the API, and the bytes that they fetch."""

from statistics import median

from benchmarks.common import decode_speed, finish, report
from tests.support import models
from tests.support.hub import Hub
from tests.support.local import serve
from tests.support.manifests import manifest

PAIRS = 9


def main():
    size = (models.download() / "model.safetensors").stat().st_size
    with Hub({models.SMOLLM: models.download()}) as hub:
        for precision in ("Full", "Int8", "Int4"):

            def shards(count, precision=precision):
                spec = {"placement": {"shardCount": count}, "quantization": {"preferred": precision}}
                env = {"HF_ENDPOINT": hub.url, "SHARDWRIGHT_CACHE": "off"}  # as on nodes that share no disk
                return serve(manifest(f"hf://{models.SMOLLM}", **spec), env=env)

            hub.bytes_sent = 0
            with shards(3) as three:
                fetched = hub.bytes_sent / size
                with shards(1) as one:
                    pairs = [(decode_speed(three), decode_speed(one)) for _ in range(PAIRS)]
            ratio, speeds = median(a / b for a, b in pairs), [median(side) for side in zip(*pairs, strict=True)]
            figure = f"{ratio:.2f} ({speeds[0]:.0f} and {speeds[1]:.0f} tokens/s)"
            report(f"{precision}: decode speed, three shards over one", figure, ratio >= 0.7)
            report(f"{precision}: bytes fetched over the checkpoint's", f"{fetched:.2f}", fetched <= 1.3)
    finish()


if __name__ == "__main__":
    main()
