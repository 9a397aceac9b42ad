"""The operator's process."""

import asyncio
import logging
import os

from shardwright_operator.kube.api import CLUSTERS, connect
from shardwright_operator.kube.supervisor import Supervisor
from shardwright_operator.kube.templates import Settings
from shardwright_operator.kube.watching import watch


async def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in ("kopf", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    async with connect(in_cluster="KUBERNETES_SERVICE_HOST" in os.environ) as api, asyncio.TaskGroup() as tasks:
        await api.list(CLUSTERS)  # without the CRD, fail now: kopf looks for it only once
        supervisor = Supervisor(api, Settings.from_environment())
        supervising = tasks.create_task(supervisor.run())
        await watch(supervisor.notice)
        supervising.cancel()


if __name__ == "__main__":
    asyncio.run(main())
