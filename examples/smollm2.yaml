# Serves a small model on three shards. It runs anywhere, with or without a cluster.
apiVersion: shardwright.dev/v1alpha1
kind: InferenceCluster
metadata:
  name: smollm
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  placement:
    shardCount: 3
