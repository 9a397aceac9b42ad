"""Where the check keeps its files, and how it runs other programs."""

import os
import subprocess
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
    try:
        code = subprocess.call(list(map(str, command)), env=os.environ | (env or {}))
    except FileNotFoundError:
        raise CheckError(f"{command[0]} is not installed; install it") from None
    if code:
        raise CheckError(f"{Path(command[0]).name} ended with {code}; {cure}")


def output_of(*command):
    """What a program prints, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
