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

# The namespaces whose InferenceClusters the operator looks after, and outside which it has no rights but to read Nodes.
# They must exist. Empty: all.
namespaces: []

# What an InferenceCluster may ask for; see docs/installing.md. An empty list allows nothing.
policy:
  # Prefixes of spec.model.source, such as hf://my-org, https://models.example/approved or pvc://.
  sources: ["*"]
  # Prefixes of the images in models' pods, those that a webhook adds too, such as registry.example/ai.
  images: ["*"]
  # The rest are patterns of names or keys. "*" alone does not cover the dangerous ones, such as LD_PRELOAD.
  env: ["*"]
  secrets: ["*"]
  configMaps: ["*"]
  runtimeClasses: ["*"]
  priorityClasses: ["*"]
  tolerations: ["*"]
  labels: ["*"]
  annotations: ["*"]

rbac:
  # Lets those with the role view, edit or admin read InferenceClusters, whose status names the cluster's nodes.
  aggregateToView: true
  # Lets those with edit or admin write them. A plan holds memory against other models, outside any quota.
  aggregateToEdit: false
  # An admission policy that keeps the operator to its own objects, which RBAC cannot say. From Kubernetes 1.30.
  admissionPolicy: true

# One for each model's pods.
networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the API, and the metrics. Empty: all.
  apiFrom: []
  metricsFrom: []

certificates:
  # They are renewed after a quarter of it.
  lifetimeSeconds: 31536000

crd:
  # Install and upgrade the CRD with the chart. It stays after an uninstall either way.
  install: true

# The rest is for the operator's own pods. One acts, and the others stand by.
replicas: 2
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
