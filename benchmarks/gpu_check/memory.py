"""How much of its device's memory each server takes.

It is read between measurements, which asking a driver would disturb. ggml keeps its buffers and its pool at the largest
size that they have had, so the highest reading is the peak.
"""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.gpu_check.workspace import output_of
from benchmarks.rivals import free_port, listens, started


class ProcessMeter:
    """Adds up what is known of each process, so servers may start at the same time."""

    allows_parallel_starts = True

    def __init__(self, method, bytes_of):
        self.method, self._bytes_of = method, bytes_of

    def reset(self):
        pass

    def read(self, side, pids):
        return self._bytes_of(pids) or None


class CardMeter:
    """Charges each change in the cards' used memory to the server that ran last, so one may run at a time."""

    allows_parallel_starts = False
    method = "the change in the cards' used memory while each server ran"

    def __init__(self, used_bytes):
        self._used_bytes = used_bytes
        self.reset()

    def reset(self):
        self._last, self._charged = self._used_bytes(), Counter()

    def read(self, side, pids):
        used = self._used_bytes()
        self._charged[side] += used - self._last
        self._last = used
        return self._charged[side]


def choose_meter(binaries, gpus, log):
    if not gpus:
        return ProcessMeter("the peak resident memory of the processes that hold layers", _resident_bytes)
    if output_of("nvidia-smi", "--list-gpus"):
        if _driver_names_processes(binaries, gpus[0], log):
            return ProcessMeter("nvidia-smi's figure for the processes that hold layers", _nvidia_process_bytes)
        return CardMeter(_nvidia_used_bytes)
    if _amd_used_bytes():
        return CardMeter(_amd_used_bytes)
    return ProcessMeter("nothing: this driver does not tell", lambda pids: 0)


def _driver_names_processes(binaries, gpu, log):
    """In a container, nvidia-smi shows no processes, or shows them by the host's ids."""
    port = free_port()
    command = [binaries / "ggml-rpc-server", "--device", gpu.name, "--port", port]
    with suppress(RuntimeError), started(command, log, lambda: listens(port), 60) as pid:
        return _nvidia_process_bytes([pid]) > 0
    return False


def _nvidia_process_bytes(pids):
    table = output_of("nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")
    return sum(int(mib) << 20 for pid, mib in re.findall(r"^(\d+), (\d+)$", table, re.MULTILINE) if int(pid) in pids)


def _nvidia_used_bytes():
    table = output_of("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits")
    return sum(int(mib) << 20 for mib in re.findall(r"\d+", table))


def _amd_used_bytes():
    return sum(int(file.read_text()) for file in Path("/sys/class/drm").glob("renderD*/device/mem_info_vram_used"))


def _resident_bytes(pids):
    total = 0
    for pid in pids:
        with suppress(OSError, psutil.Error):
            status = Path(f"/proc/{pid}/status")
            peak = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
            total += int(peak[1]) << 10 if peak else psutil.Process(pid).memory_info().rss
    return total
