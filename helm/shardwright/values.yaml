# The image of the operator, gateways and CPU workers. Build it from the Dockerfile.
image:
  repository: localhost/shardwright
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# Whole references, such as registry.example/shardwright:0.1.0-cuda, built from the same commit as the image above.
# Empty: those workers run that image too, and compute on the CPU unless it is itself built for their GPU.
gpuImages:
  # For NVIDIA.
  cuda: ""
  # For AMD and Intel.
  vulkan: ""

# Where workers keep the weights that they fetched.
cache:
  enabled: true
  # The most that one cache holds.
  size: 100Gi
  # A pod's volume without its name, such as {hostPath: {path: /var/cache/shardwright}}; see docs/installing.md.
  # Empty: an emptyDir, which outlives a worker's restart but not its pod.
  volume: {}

# Such as [{name: registry}]. A Secret of that name must also be in each InferenceCluster's namespace.
imagePullSecrets: []

# A mirror of the Hugging Face hub for all models. Empty: huggingface.co.
hfEndpoint: ""

# For the operator, gateways and workers. A change replaces all their pods.
logs:
  # Or json.
  format: text
  # Or debug, warning, error.
  level: info

# See docs/operating.md. The labels are those that your Prometheus or Grafana selects by.
monitoring:
  # These two need the Prometheus Operator's CRDs.
  podMonitors:
    enabled: false
    # Such as 15s. Empty: Prometheus' own.
    interval: ""
    labels: {}
  rules:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    # Empty: the release's.
    namespace: ""
    # Empty: {grafana_dashboard: "1"}.
    labels: {}

crd:
  # Install and upgrade the CRD with the chart. It stays after an uninstall either way.
  install: true

# The rest is for the operator's own pod.
resources:
  requests:
    cpu: 50m
    memory: 192Mi
nodeSelector: {}
affinity: {}
# Kubernetes would otherwise leave the operator on a dead node for five minutes.
tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
