"""How a process ends. Each case has a process of its own."""

import os
import subprocess
import sys

import pytest

TASKS = """
import asyncio, sys, time
from shardwright.runtime.lifetime import run_until_one_ends

async def end():
    await asyncio.sleep(0)
    if sys.argv[1] == "fails":
        raise OSError("the socket is gone")

asyncio.run(run_until_one_ends(asyncio.to_thread(time.sleep, 600), asyncio.sleep(0), end()))
"""
PARENT = "from shardwright.runtime.lifetime import exit_with_parent; exit_with_parent()"


def run(*arguments, **options):
    return subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True, timeout=60, **options)


@pytest.mark.parametrize(("how", "code"), [("returns", 0), ("fails", 1)])
def test_a_process_ends_with_an_essential_task_though_a_thread_is_busy(how, code):
    """Another task returns at the same moment, which must not hide the failure."""
    done = run(TASKS, how)
    assert (done.returncode, "OSError: the socket is gone" in done.stderr) == (code, how == "fails")


def test_a_process_ends_with_its_parent_or_when_it_cannot_watch_it():
    assert run(PARENT, input="anything").returncode == 0
    with open(os.devnull, "wb") as unreadable:
        done = run(PARENT, stdin=unreadable)
    assert (done.returncode, "the process cannot go on" in done.stderr) == (1, True)
