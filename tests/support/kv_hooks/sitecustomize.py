"""With this folder on PYTHONPATH, files in the folder KV_HOOKS steer the workers. See tests/support/incidents.py."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

if "shardwright_worker" in sys.orig_argv:
    from shardwright_worker.kv_store.store import KvStore
    from shardwright_worker.kv_store.tree import PageTree
    from shardwright_worker.metrics import StepTimes

    FOLDER = Path(os.environ["KV_HOOKS"])
    LONGEST_DECODE_STEP = 16  # with draft tokens
    SLOWEST_STEP = 1.5  # seconds. A handover waits only so long for the step in flight
    calls, trees = Counter(), set()
    session = threading.local()  # each has a thread, and numbers its own requests
    observe, read, add = StepTimes.observe, KvStore.read, PageTree.add

    def order(name):
        with suppress(FileNotFoundError):
            return (FOLDER / name).read_text()
        return ""

    def take(name):
        """Returns True to one process only."""
        with suppress(FileNotFoundError):
            (FOLDER / name).unlink()
            return True
        return False

    def sure_position(entry):
        """A step of drafts alone counts at the last verified token, since taking drafts back loses no work."""
        return min(entry.position, entry.position + entry.tokens - entry.drafts - 1)

    def log_of(request):
        """A request keeps the log that it began in, since its steps can be in flight after its answer has ended."""
        return FOLDER / vars(session).setdefault(request, f"steps-{order('log')}")

    def log_and_crawl(self, step, seconds):
        """On the first shard, after each step of a session."""
        observe(self, step, seconds)
        if step.data.dtype.kind != "i" or not step.entries:
            return
        for entry in step.entries:
            with log_of(entry.request).open("a") as log:
                log.write(f"{sure_position(entry)} {entry.tokens}\n")
        if order("slow-steps"):  # as a large model's are, which take about as long for a few tokens as for one
            time.sleep(0.03)
        entry, began = step.entries[0], time.monotonic()
        while (start := order("crawl")) and entry.tokens <= LONGEST_DECODE_STEP:
            # Each token takes longer than the one before, so that an answer outlasts an incident on a busy machine.
            if time.monotonic() - began >= min((entry.position - int(start)) * entry.tokens * 0.01, SLOWEST_STEP):
                break
            time.sleep(0.02)

    def pause_if_told(place):
        if take(f"pause-in-{place}"):
            (draft := FOLDER / "paused.draft").write_text(str(os.getpid()))
            draft.replace(FOLDER / "paused")
            while order("paused"):
                time.sleep(0.02)

    def is_nth(number, *what):
        calls[what] += 1
        return calls[what] % number == 0

    def must_blank(part):
        if part.window is None:
            return order("blank-page") and is_nth(10, part) and take("blank-page")
        # A window's first page may be all but outside it.
        return order("blank-slot") and is_nth(2 if part.window else 1, part) and take("blank-slot")

    def read_with_faults(self, name, part):
        if order("pause-in-read") and is_nth(10, "pause"):
            pause_if_told("read")
        pieces = read(self, name, part)
        if pieces and must_blank(part):
            return [replace(piece, data=bytes(len(piece.data))) for piece in pieces]
        return pieces

    def add_after_pause(self, *arguments, **options):
        trees.add(self)
        if was_told_before_start and is_nth(10, "add"):
            pause_if_told("transfer")
        return add(self, *arguments, **options)

    def damage(*_):
        """Flips one bit in each layer's piece of every conversation's tenth page, and leaves the checksums."""
        for tree in trees:
            with tree.lock:
                for pieces in (
                    each for page in tree.pages.values() if page.number == 9 for each in page.pieces.values()
                ):
                    data = bytearray(pieces[0].data)
                    data[len(data) // 2] ^= 1
                    pieces[0] = pieces[0]._replace(data=bytes(data))
        (FOLDER / f"damaged-{os.getpid()}").touch()

    was_told_before_start = bool(order("pause-in-transfer"))
    StepTimes.observe, KvStore.read, PageTree.add = log_and_crawl, read_with_faults, add_after_pause
    signal.signal(signal.SIGUSR1, damage)
