"""The operator's process."""

import asyncio
import os

from shardwright import logs
from shardwright_operator.kube.api import CLUSTERS, connect
from shardwright_operator.kube.metrics import export
from shardwright_operator.kube.supervisor import Supervisor
from shardwright_operator.kube.templates import Settings
from shardwright_operator.kube.watching import watch


async def main() -> None:
    settings = Settings.from_environment()
    logs.configure(settings.logs, sees_prompts=False)
    async with connect(in_cluster="KUBERNETES_SERVICE_HOST" in os.environ) as api, asyncio.TaskGroup() as tasks:
        await api.list(CLUSTERS)  # without the CRD, fail now: kopf looks for it only once
        supervisor = Supervisor(api, settings)
        supervising = tasks.create_task(supervisor.run())
        async with export(supervisor):
            await watch(supervisor.notice)
        supervising.cancel()


if __name__ == "__main__":
    asyncio.run(main())
