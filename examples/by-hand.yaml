# Splits the layers by hand over the nodes of kind-config.yaml. layerEnd is exclusive.
apiVersion: shardwright.dev/v1alpha1
kind: InferenceCluster
metadata:
  name: by-hand
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    maxSeqLen: 2048
  shards:
    - {name: front, node: shardwright-worker, layerStart: 0, layerEnd: 16}
    - {name: middle, node: shardwright-worker2, layerStart: 16, layerEnd: 25}
    - {name: back, node: shardwright-worker3, layerStart: 25, layerEnd: 30}
