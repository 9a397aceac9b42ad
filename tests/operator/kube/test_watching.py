"""What the watches log while the API server fails, with the real kopf."""

import os
import subprocess
import sys

from tests.support.api_server import ApiServer
from tests.support.manifests import save

# kopf's thread cannot be stopped, so it gets a process. That ends when kopf has failed a second time.
SCRIPT = """if True:
    import asyncio, logging, os, kopf
    from shardwright_operator.kube.cache.watching import Watches
    from shardwright_operator.kube.client.api import connect

    class ExitAfterSecondRetry(logging.StreamHandler):
        def handle(self, record):
            super().handle(record)
            if "attempt #2 failed" in record.getMessage():
                logging.getLogger("other").warning("this is not kopf, and will retry")
                os._exit(0)

    async def main():
        async with connect(in_cluster=False) as api:
            await Watches(api, []).run(print, print)

    kopf.login_with_service_account = lambda **_: None  # in case the tests run in a pod
    logging.basicConfig(handlers=[ExitAfterSecondRetry()])
    asyncio.run(main())
"""


def test_kopf_logs_only_the_first_retry_of_a_request(tmp_path):
    with ApiServer() as server:
        server.refusals = {"api": 500, "apis": 500}
        kubeconfig = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server.url}}],
            "users": [{"name": "test", "user": {"token": "token"}}],
        }
        environment = os.environ | {"KUBECONFIG": str(save(tmp_path / "kubeconfig", kubeconfig))}
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, timeout=60
        )
    assert done.returncode == 0, done.stderr
    assert "attempt #1 failed" in done.stderr
    assert "attempt #2" not in done.stderr
    assert "OS signals" not in done.stderr
    assert "this is not kopf" in done.stderr
