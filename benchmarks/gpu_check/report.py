"""The report's three files: figures as JSON, the same as Markdown, and the logs. Each stage adds to them."""

import json
import os
import platform
import re
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu_check.markdown import render
from benchmarks.gpu_check.workspace import ROOT, cores, output_of

_LOG_BYTES = 100_000  # from each end of each log
_SETTINGS = re.compile(r"(SHARDWRIGHT|GGML|LLAMA)_(?!.*(KEY|TOKEN$|SECRET))\w+|CUDA_VISIBLE_DEVICES|CMAKE_ARGS")


class Report:
    def __init__(self, prefix, work):
        self.markdown, self._json, self._log = (Path(f"{prefix}.{suffix}") for suffix in ("md", "json", "log"))
        self._logs = work / "logs" / prefix.name
        for folder in (prefix.parent, self._logs):
            folder.mkdir(parents=True, exist_ok=True)
        self.data = {"machine": {}, "stages": {}, "comparisons": {}}
        if self._json.exists():
            self.data |= json.loads(self._json.read_text())
        else:
            for stale in self._logs.iterdir():
                stale.unlink()

    def describe_machine(self):
        gpus = output_of("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
        settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if _SETTINGS.fullmatch(name)]
        self.data["machine"] = {
            "Date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
            "Commit": output_of("git", "-C", ROOT, "describe", "--always", "--dirty").strip(),
            "System": f"{platform.platform()}, Python {platform.python_version()}",
            "Processor": f"{_processor()}, {cores()} cores",
            "NVIDIA cards": "; ".join(gpus.splitlines()),
            "Environment": " ".join(settings),
        }

    def new_comparison(self, model, **settings):
        self.data["comparisons"][model] = {**settings, "notes": [], "sides": {}, "rows": {}}
        return self.comparison(model)

    def comparison(self, model):
        return self.data["comparisons"][model]

    def new_log(self, name):
        (log := self._logs / f"{name}.log").write_bytes(b"")
        return log

    def save(self):
        _replace(self._json, json.dumps(self.data, indent=1).encode())
        _replace(self.markdown, render(self.data).encode())
        _replace(self._log, b"".join(map(_excerpt, sorted(self._logs.glob("*.log")))))


def _processor():
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return named[1]
    return output_of("sysctl", "-n", "machdep.cpu.brand_string").strip() or platform.machine()


def _excerpt(log):
    text = log.read_bytes()
    if len(text) > 2 * _LOG_BYTES:
        text = text[:_LOG_BYTES] + b"\n[...]\n" + text[-_LOG_BYTES:]
    return f"===== {log.stem}\n".encode() + text + b"\n"


def _replace(file, contents):
    """In one step, so that a run that is killed leaves whole files."""
    draft = file.with_name(f"{file.name}.draft")
    draft.write_bytes(contents)
    draft.replace(file)
