"""What mutual TLS costs an operator of 50 InferenceClusters: memory, processor time for checks, and one renewal.

The operator's own monitors call a second process, which answers for all members with an empty report.
"""

import asyncio
import multiprocessing
import socket
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.common import finish, report
from shardwright.protocol.control import GATEWAY, Address, WorkerReport, identity
from shardwright.runtime.tls import WORKER, Credentials
from shardwright_operator.certificates import LIFETIME, SigningKeys, issue, operator_context
from shardwright_operator.members.monitor import Monitor
from shardwright_operator.platform import Instance
from shardwright_operator.policy.observation import Contact

CLUSTERS, MEMBERS, SECONDS = [f"uid{number}" for number in range(50)], "abcd", 10


async def answer(me, reader, writer):
    body = WorkerReport(identity=me).model_dump_json().encode()
    with suppress(OSError, EOFError):
        while await reader.readuntil(b"\r\n\r\n"):
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))


def worker_context(uid, keys):
    with tempfile.TemporaryDirectory() as folder:
        for file, text in issue(uid, WORKER, keys).items():
            Path(folder, file).write_text(text)
        return Credentials(Path(folder)).context(server=True)


async def be_members(keys, sockets):
    for (uid, name), sock in sockets.items():
        await asyncio.start_server(partial(answer, identity(uid, name)), sock=sock, ssl=worker_context(uid, keys))
    await asyncio.Event().wait()


async def watch(uid, keys, sockets):
    monitor = Monitor(lambda: None)
    monitor.tls, monitor.fast_checks = operator_context(uid, keys), False
    here = Address(host="127.0.0.1")
    instances = {name: Instance("n", here, sockets[uid, name].getsockname()[1]) for name in MEMBERS}
    while any(seen.contact is not Contact.ANSWERED for seen in (await monitor.track(uid, instances)).values()):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    return monitor


async def measure(keys, sockets):
    await (await watch(CLUSTERS[0], keys, sockets)).close()  # so that what is loaded once does not count
    before = psutil.Process().memory_info().rss
    monitors = [await watch(uid, keys, sockets) for uid in CLUSTERS]
    began = time.process_time()
    await asyncio.sleep(SECONDS)
    share, grown = (time.process_time() - began) / SECONDS, (psutil.Process().memory_info().rss - before) / 2**20
    report(f"memory for {len(CLUSTERS)} contexts and {len(sockets)} connections, MiB", f"{grown:.1f}", grown < 20)
    report("share of a core, checking each member once a second", f"{share:.1%}")
    began = time.process_time()
    for uid, monitor in zip(CLUSTERS, monitors, strict=True):
        issue(uid, WORKER, keys), issue(uid, GATEWAY, keys), operator_context(uid, keys)
        await monitor.close()
    report("making all certificates of one renewal, s", f"{time.process_time() - began:.2f}")


def main():
    keys = SigningKeys.new(time.time(), LIFETIME)
    sockets = {(uid, name): socket.create_server(("127.0.0.1", 0)) for uid in CLUSTERS for name in MEMBERS}
    multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(be_members(keys, sockets)), daemon=True
    ).start()
    asyncio.run(measure(keys, sockets))
    finish()


if __name__ == "__main__":
    main()
