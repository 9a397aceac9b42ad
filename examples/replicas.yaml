# Two pipelines behind two gateways, so that a node's loss or an update never leaves the model without one.
apiVersion: shardwright.dev/v1alpha1
kind: InferenceCluster
metadata:
  name: smollm
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 2
  gateways: 2
