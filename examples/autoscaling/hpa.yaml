# Adds replicas while requests are queueing, and keeps enough of them for the requests that are running.
# It needs an adapter that serves these two gauges as external metrics, such as prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: smollm
spec:
  scaleTargetRef: {apiVersion: shardwright.dev/v1alpha1, kind: InferenceCluster, name: smollm}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: External
      external:
        metric: {name: shardwright_requests_waiting, selector: {matchLabels: {model: smollm}}}
        target: {type: AverageValue, averageValue: "2"}
    - type: External
      external:
        metric: {name: shardwright_requests_running, selector: {matchLabels: {model: smollm}}}
        target: {type: AverageValue, averageValue: "6"}
