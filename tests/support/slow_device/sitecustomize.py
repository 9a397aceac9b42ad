"""With this folder on PYTHONPATH, a worker's device takes SECONDS_PER_TOKEN more for each token of a step.

Sleeping makes it equally slow on every machine, which throttling its process would not.
"""

import os
import sys
import time

if "shardwright_worker" in sys.orig_argv:
    from shardwright_worker.ggml import Device
    from shardwright_worker.runner.batch import BatchRunner

    run, compute, owed = BatchRunner.run, Device.compute, []

    def run_slowly(self, step):
        owed.append(len(step.data) * float(os.environ["SECONDS_PER_TOKEN"]))
        return run(self, step)

    def compute_slowly(self, *arguments, **options):
        time.sleep(owed.pop() if owed else 0)
        return compute(self, *arguments, **options)

    BatchRunner.run, Device.compute = run_slowly, compute_slowly
