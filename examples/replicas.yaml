# Runs two replicas behind two gateways, so that the model keeps serving through an update or the loss of a node.
apiVersion: shardwright.dev/v1alpha1
kind: InferenceCluster
metadata:
  name: smollm
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 2
  gateways: 2
