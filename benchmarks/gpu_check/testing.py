"""The stage `tests`: the project's architecture, batching and GPU tests, on the device.

This module is also a pytest plugin, which skips the tests that would download a model.
"""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest

from benchmarks.gpu_check.devices import find_gpus
from benchmarks.gpu_check.workspace import ROOT, CheckError, cores

_TESTS = [
    "tests/worker/test_gpu_path.py",
    "tests/worker/test_architectures.py",
    "tests/worker/test_batching.py",
    "tests/worker/test_int8_cache.py",
    "tests/worker/tensor_parallel/test_slices.py::test_every_architecture_matches_the_unsplit_model",
    "tests/local/test_gpus.py",
]
_MOST_JOBS = 8
_JOB_BYTES = 1 << 30  # of the GPU's memory, mostly for a CUDA context


def run_tests(workspace, report, device, options):
    if missing := [name for name in ("torch", "transformers") if not find_spec(name)]:
        raise CheckError(f"no test ran, because {missing[0]} is missing; gather again, with --with-torch")
    gpus = find_gpus(workspace.binaries, device)
    jobs = max(min(cores(), _MOST_JOBS, *(gpu.free_bytes // _JOB_BYTES for gpu in gpus[:1])), 1)
    results = workspace.work / "tests.xml"
    results.unlink(missing_ok=True)
    tests = options.tests or [test for test in _TESTS if (ROOT / test.partition("::")[0]).exists()]
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-p", "timeout", "-p", __name__, "-p", "no:cacheprovider"]
    command += [f"--numprocesses={jobs}", "--dist=worksteal", "--tb=short", "-ra", f"--junitxml={results}", *tests]
    settings = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    settings["SHARDWRIGHT_TEST_DEVICE"] = "gpu" if gpus else "cpu"
    log = report.new_log("tests")
    in_time = _run_pytest(command, os.environ | settings, log, options.tests_timeout)
    counts, report.data["failedTests"] = read_results(results) if results.exists() else (Counter(), {})
    outcome = ", ".join(f"{count} {name}" for name, count in counts.items()) or "no test ran"
    if not in_time:
        raise CheckError(f"stopped after {options.tests_timeout} s, with {outcome}; raise --tests-timeout")
    if counts["failed"]:
        raise CheckError(f"{outcome}; the report lists them, and the log has their tracebacks")
    if not counts["passed"]:
        raise CheckError(f"{outcome}; the log ends: {log.read_text(errors='replace')[-300:]}")
    return f"{outcome}, on {gpus[0].description if gpus else 'the CPU'}"


def _run_pytest(command, environment, log, seconds):
    """Returns whether it ended in time."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
            return True
        process.send_signal(signal.SIGINT)  # on which it still writes the results so far
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        return False
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_results(file):
    """From pytest's JUnit file: how many tests had each outcome, and each failure's message."""
    counts, failures = Counter(), {}
    for case in ElementTree.parse(file).iterfind(".//testcase[@name]"):
        if problems := [*case.iter("failure"), *case.iter("error")]:
            counts["failed"] += 1
            failures[f"{case.get('classname')}::{case.get('name')}"] = problems[0].get("message", "")[:300]
        else:
            counts["passed" if case.find("skipped") is None else "skipped"] += 1
    return counts, failures


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return (yield)
    except LocalEntryNotFoundError:
        pytest.skip("it needs a model that is not in Hugging Face's cache")


pytest_runtest_setup = pytest_runtest_call  # fixtures download models too
