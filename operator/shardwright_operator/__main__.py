"""The operator's process."""

import asyncio
import gc
import signal
import sys

from shardwright.runtime import logs
from shardwright_operator.http_server import serve
from shardwright_operator.kube import health
from shardwright_operator.kube.cache.watching import Watches
from shardwright_operator.kube.client.api import connect
from shardwright_operator.kube.installation import Installation
from shardwright_operator.kube.leader_election import ElectionTiming, LeaderElection
from shardwright_operator.kube.manager import Manager
from shardwright_operator.kube.metrics import export
from shardwright_operator.kube.specs.templates import ChartSettings


async def main() -> None:
    settings, here, stop = ChartSettings.from_environment(), Installation.from_environment(), asyncio.Event()
    logs.configure(settings.logs, sees_prompts=False)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with connect(here.in_cluster) as api:
        lease, watches = LeaderElection(api, *here.lease, here.replica, ElectionTiming()), Watches(api, here.namespaces)
        # The Lease stops the loops too, but a process that was frozen would run them first.
        supervisor = Manager(api.writing_while(lease.is_held), settings, here.namespaces)
        async with (
            serve(health.routes(lease, supervisor, watches), here.host, health.HEALTH_PORT),
            export(supervisor, here.host),
            asyncio.TaskGroup() as tasks,
        ):
            leading = tasks.create_task(lease.lead(supervisor.run, supervisor.doubt))
            watching = tasks.create_task(watches.run(supervisor.notice, supervisor.doubt))
            await stop.wait()
            leading.cancel()
            watching.cancel()


if __name__ == "__main__":
    # After each system call the event loop waits this long for a thread that plans. By default it is 5 ms.
    sys.setswitchinterval(0.0002)
    # Parsing a list makes many objects and no cycle, and each collection would go through all the libraries' objects.
    gc.freeze()
    gc.set_threshold(20_000, 5, 5)
    asyncio.run(main())
