"""Where the check keeps its files, and how it runs other programs."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class CheckError(Exception):
    """A failure whose message names the cause and the cure, so that no traceback is needed."""


@dataclass(frozen=True)
class Workspace:
    gathered: Path  # all that a machine with no network must be brought
    work: Path  # what can be made again from that

    @property
    def source_archive(self):
        return self.gathered / "llama.cpp.tar.xz"

    @property
    def binaries_archive(self):
        return self.gathered / "binaries.tar.xz"

    @property
    def nvml_header(self):
        return self.gathered / "nvml.h"

    @property
    def wheels(self):
        return self.gathered / "wheels"

    @property
    def binaries(self):
        return self.work / "bin"

    @property
    def venv(self):
        return self.work / "venv"

    @property
    def python(self):
        return self.venv / "bin" / "python"

    @property
    def models(self):
        return self.work / "models"


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def run(*command, cure, env=None):
    """Run a program whose output goes to the terminal."""
    run_together([command], cure=cure, env=env)


def run_together(commands, cure, env=None):
    """Run programs at the same time. The first that fails stops the others, and all that they have started."""
    running = []
    try:
        for command in commands:
            if not shutil.which(command[0]):
                raise CheckError(f"{command[0]} is not installed; install it")
            running.append(
                subprocess.Popen(list(map(str, command)), env=os.environ | (env or {}), start_new_session=True)
            )
        while running:
            time.sleep(0.05)
            for process in [process for process in running if process.poll() is not None]:
                running.remove(process)
                if process.returncode:
                    raise CheckError(f"{process.args[0]} ended with {process.returncode}; {cure}")
    finally:
        for process in running:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()


def output_of(*command):
    """What a program prints, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
