# Runs one replica for every eight running or waiting requests, and scales to zero after 15 minutes without any.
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
        # Running requests count too. Otherwise KEDA would scale in as soon as enough replicas had emptied the queue.
        query: >-
          sum(max_over_time(shardwright_requests_waiting{namespace="default", model="smollm"}[1m]))
          + sum(max_over_time(shardwright_requests_running{namespace="default", model="smollm"}[1m]))
        threshold: "8" # Keep this equal to spec.maxConcurrency.
