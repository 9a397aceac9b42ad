"""With this folder on PYTHONPATH, a worker in a kubelab finds a GPU of a given size, and computes on the CPU.

The cards are the files cards/NODE/PCI_ADDRESS beside this one, and each holds a size in bytes. As with a device plugin,
a pod gets a card that no other has, whatever its size, and keeps it until it ends.
"""

import fcntl
import os
import socket
import sys
import time
from pathlib import Path


def take(card):
    """Lock a card if it is free. The descriptor stays open, so the lock lasts as long as the process."""
    descriptor = os.open(card, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    return True


def take_free_card():
    node = socket.gethostname().partition("-")[0]  # a worker's name begins with its node's
    cards = sorted((Path(__file__).parent / "cards" / node).iterdir())
    # A pod that was deleted by force may live a moment longer than the scheduler thinks.
    while not (card := next(filter(take, cards), None)):
        time.sleep(0.1)
    return card


if "shardwright_worker" in sys.orig_argv:
    from shardwright_worker.ggml import device
    from shardwright_worker.ggml.library import CPU, api

    card = take_free_card()
    size = int(card.read_text())
    device.gpus = lambda: [api()["backend_dev_by_type"](CPU)]
    device.pci_address = lambda _: card.name
    device.Device.memory = lambda _: (size, size)
