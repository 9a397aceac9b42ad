import re
import subprocess

import httpx2

from tests.support.clients import eventually
from tests.support.manifests import manifest


def test_the_operator_serves_each_models_conditions(cluster):
    cluster.apply(manifest("pvc://missing/model"))  # which stalls before any pod is made
    command = ["kubectl", "--kubeconfig", cluster.kubeconfig, "-n", "shardwright", "port-forward"]
    stalled = f'model="test",namespace="{cluster.namespace}",reason="VolumeUnusable",status="True"}} 1'
    with subprocess.Popen([*command, cluster.leader()["metadata"]["name"], ":8081"], stdout=subprocess.PIPE) as forward:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline().decode())
            assert address, "kubectl cannot forward the port"
            eventually(lambda: stalled in httpx2.get(f"http://{address[0]}/metrics", trust_env=False).text, 20)
        finally:
            forward.kill()
