"""The check that `helm test` runs with the operator's rights. It changes nothing."""

import asyncio
import sys

from shardwright.errors import ShardwrightError
from shardwright.records import Json
from shardwright_operator.kube.cache.lists import MANAGED_SELECTOR
from shardwright_operator.kube.client.api import CLUSTERS, LEASES, NODES, OWNED, PODS, KubeApi, connect
from shardwright_operator.kube.installation import Installation
from shardwright_operator.kube.leader_election import ElectionTiming

_POLL_SECONDS = 0.5


async def check(api: KubeApi, installation: Installation) -> str:
    """List all that the operator must be able to list, and wait to see the leader renew its Lease."""
    await api.list(NODES, label_selector=MANAGED_SELECTOR)
    clusters: list[Json] = []
    for namespace in installation.namespaces or [None]:
        clusters += await api.list(CLUSTERS, namespace)
        for kind in (PODS, *OWNED.values()):
            await api.list(kind, namespace, label_selector=MANAGED_SELECTOR)
    previous = None
    for _ in range(round(2 * ElectionTiming.lease_duration / _POLL_SECONDS)):
        lease = (await api.get(LEASES, *installation.lease) or {}).get("spec", {})
        if previous is not None and lease.get("holderIdentity") and lease != previous:
            return f"{lease['holderIdentity']} leads, and can see {len(clusters)} InferenceClusters"
        previous = lease
        await asyncio.sleep(_POLL_SECONDS)
    raise ShardwrightError(f"no replica renews the Lease {'/'.join(installation.lease)}; read the operator's log")


async def main() -> None:
    installation = Installation.from_environment()
    async with connect(installation.in_cluster) as api:
        print(await check(api, installation))


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except ShardwrightError as error:
        sys.exit(str(error))
