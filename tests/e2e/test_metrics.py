from tests.support.clients import eventually
from tests.support.manifests import manifest


def test_only_the_leader_serves_each_models_conditions(cluster):
    cluster.apply(manifest("pvc://missing/model"))  # which stalls before any pod is made
    stalled = f'model="test",namespace="{cluster.namespace}",reason="VolumeUnusable",status="True"}} 1'
    leader = cluster.leader()
    eventually(lambda: stalled in cluster.operator_metrics(leader), 20)
    (other,) = (pod for pod in cluster.operators() if pod["metadata"]["uid"] != leader["metadata"]["uid"])
    ours = [line for line in cluster.operator_metrics(other).splitlines() if line.startswith("shardwright_")]
    assert ours == ["shardwright_leader 0.0"]
