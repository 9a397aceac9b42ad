"""Prints this machine's GPUs as JSON.

`shardwright run` runs it as a process of its own, because asking a GPU for its memory opens a context that holds
hundreds of MiB of it until the process ends.
"""

from shardwright.protocol.local_gpus import LocalGpus
from shardwright_worker.ggml import EngineError, backends


def main() -> None:
    try:
        found = backends.cards()
        cards = LocalGpus(found=found, why_none=None if found else backends.why_no_gpu())
    except EngineError as error:
        cards = LocalGpus(why_none=str(error))
    print(cards.model_dump_json())


if __name__ == "__main__":
    main()
