# The one image that the operator, gateways and workers run. Build it from the Dockerfile.
image:
  repository: localhost/shardwright
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# Such as [{name: registry}]. A Secret of that name must also be in each InferenceCluster's namespace.
imagePullSecrets: []

# A mirror of the Hugging Face hub for all models. Empty: huggingface.co.
hfEndpoint: ""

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
