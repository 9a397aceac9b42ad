"""What `helm test` runs, with the operator's rights. It changes nothing."""

import asyncio
import sys

from shardwright.errors import ShardwrightError
from shardwright.records import Json
from shardwright_operator.kube.cache.lists import OURS
from shardwright_operator.kube.client.api import CLUSTERS, LEASES, NODES, OWNED, PODS, KubeApi, connect
from shardwright_operator.kube.installation import Installation
from shardwright_operator.kube.leader_election import ElectionTiming


async def check(api: KubeApi, here: Installation) -> str:
    await api.list(NODES, label_selector=OURS)
    clusters: list[Json] = []
    for namespace in here.namespaces or [None]:
        clusters += await api.list(CLUSTERS, namespace)
        for kind in (PODS, *OWNED.values()):
            await api.list(kind, namespace, label_selector=OURS)
    first = None
    for _ in range(round(4 * ElectionTiming.takeover)):
        lease = (await api.get(LEASES, *here.lease) or {}).get("spec", {})
        if first is not None and lease.get("holderIdentity") and lease != first:
            return f"{lease['holderIdentity']} leads, and can see {len(clusters)} InferenceClusters"
        first = lease
        await asyncio.sleep(0.5)
    raise ShardwrightError(f"no replica renews the Lease {'/'.join(here.lease)}; read the operator's log")


async def main() -> None:
    here = Installation.from_environment()
    async with connect(here.in_cluster) as api:
        print(await check(api, here))


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except ShardwrightError as error:
        sys.exit(str(error))
