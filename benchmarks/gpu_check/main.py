"""Running the stages in turn, and noting in the report how each went."""

import os
import signal
import sys
import time
import traceback
from importlib.util import find_spec

from benchmarks.gpu_check import build, gather
from benchmarks.gpu_check.environment import compile_kernels, prepare_python, stage_environment
from benchmarks.gpu_check.options import STAGES, parse_options
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.workspace import ROOT, CheckError, Workspace

_INNER_STAGES = ["tests", "models", "compare"]  # which import the project, and so need its environment


def main(arguments):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers are stopped, as on Ctrl-C
    options = parse_options(arguments)
    workspace = Workspace(options.gathered, options.work)
    report = Report(options.report, workspace.work)
    stages = [stage for stage in STAGES if stage in (options.stages or _default_stages(workspace))]
    inner = [stage for stage in stages if stage in _INNER_STAGES]
    if options.inner:
        # Figures are worth having even if a test fails, so every stage runs.
        succeeded = [_run_stage(stage, workspace, report, options) for stage in inner]
        print(
            f"\n{report.markdown.read_text()}\nThis report is {options.report}.md, with a .json and a .log beside it."
        )
        return 0 if all(succeeded) else 1
    report.describe_machine()
    outer = [stage for stage in stages if stage not in inner] + ["environment"] * bool(inner)
    if not all(_run_stage(stage, workspace, report, options) for stage in outer):
        return 1
    if inner:
        python = str(prepare_python(workspace))
        os.execve(python, [python, ROOT / "tools/gpu-check", "--inner", *arguments], stage_environment(workspace))
    return 0


def _default_stages(workspace):
    """A machine that was brought the gathered files may have no network."""
    return [*["gather"] * (not workspace.wheels.exists()), "build", *_INNER_STAGES]


def _run_stage(stage, workspace, report, options):
    """Returns whether it succeeded."""
    print(f"== {stage}", flush=True)
    entry = report.data["stages"][stage] = {"result": "NOT FINISHED"}
    report.save()
    began = time.monotonic()
    try:
        entry |= {"detail": _work(stage, workspace, report, options), "result": "ok"}
    except (CheckError, SystemExit) as error:
        entry |= {"detail": str(error), "result": "FAILED"}
    except KeyboardInterrupt:
        sys.exit(f"Stopped. What was measured is in {report.markdown}.")
    except Exception as error:
        report.new_log(f"{stage}-error").write_text(traceback.format_exc())
        entry |= {"detail": f"{type(error).__name__}: {error}; the traceback is in the log", "result": "FAILED"}
    finally:
        entry["seconds"] = round(time.monotonic() - began)
        report.save()
    print(f"== {stage}: {entry['result']} after {entry['seconds']} s: {entry['detail']}", flush=True)
    return entry["result"] == "ok"


def _work(stage, workspace, report, options):
    """Do a stage, and return a line about it for the report."""
    match stage:
        case "gather":
            # When all stages run here, nothing has to be carried, so PyTorch's size is no obstacle.
            with_torch = options.with_torch or not (
                options.stages or (find_spec("torch") and find_spec("transformers"))
            )
            return gather.gather(workspace, options.python_version, options.installed, with_torch)
        case "build":
            return build.build(workspace, options.device, options.binaries)
        case "pack":
            build.pack(workspace, options.binaries)
            return gather.describe(workspace)
        case "environment":
            return f"runs in {prepare_python(workspace)}"
        case "tests":
            from benchmarks.gpu_check.testing import run_tests

            return run_tests(workspace, report, _prepare_device(workspace, options), options)
        case "models":
            from benchmarks.gpu_check.models import write_models

            return write_models(workspace, options.models)
        case "compare":
            from benchmarks.gpu_check.compare import compare

            return compare(workspace, report, _prepare_device(workspace, options), options)


def _prepare_device(workspace, options):
    if (device := build.built_device(workspace, options.device)) == "cpu":
        compile_kernels()
    return device
