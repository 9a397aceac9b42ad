"""The labels that Shardwright reads and writes."""

MEMORY = "shardwright.dev/memory"  # on nodes: overrides what is detected

MANAGED_BY = "app.kubernetes.io/managed-by"
COMPONENT = "app.kubernetes.io/component"
CLUSTER = "shardwright.dev/cluster"
SHARD = "shardwright.dev/shard"
WORKER = "shardwright.dev/worker"
LAYER_START = "shardwright.dev/layer-start"
LAYER_END = "shardwright.dev/layer-end"
PRECISION = "shardwright.dev/precision"
