# A replica for every eight requests that run or wait, and none after 15 quiet minutes.
# It needs KEDA, and a Prometheus that scrapes the chart's PodMonitors.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: smollm
spec:
  scaleTargetRef: {apiVersion: shardwright.dev/v1alpha1, kind: InferenceCluster, name: smollm}
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 5
  cooldownPeriod: 900
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # The queue alone would empty as soon as there were enough replicas, and then ask for fewer.
        query: >-
          sum(max_over_time(shardwright_requests_waiting{namespace="default", model="smollm"}[1m]))
          + sum(max_over_time(shardwright_requests_running{namespace="default", model="smollm"}[1m]))
        threshold: "8" # spec.maxConcurrency
