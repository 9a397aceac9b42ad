# Serves a model with a small one of the same family as its draft, for speculative decoding. The answers stay the same.
# It runs anywhere, with or without a cluster.
apiVersion: shardwright.dev/v1alpha1
kind: InferenceCluster
metadata:
  name: smollm-drafted
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-1.7B-Instruct
    draft:
      source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  quantization:
    preferred: Int8
