# Four nodes with unequal GPUs, for the --nodes flag. This is the format of `kubectl get nodes -o yaml`, reduced to the
# fields that the planner reads.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Node
    metadata:
      name: a6000
      labels: {nvidia.com/gpu.memory: "49140", nvidia.com/gpu.count: "1"}
    status:
      allocatable: {cpu: "32", memory: 128Gi, nvidia.com/gpu: "1"}
  - apiVersion: v1
    kind: Node
    metadata:
      name: rtx4090
      labels: {nvidia.com/gpu.memory: "24564", nvidia.com/gpu.count: "1"}
    status:
      allocatable: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}
  - apiVersion: v1
    kind: Node
    metadata:
      name: rtx4080
      labels: {nvidia.com/gpu.memory: "16376", nvidia.com/gpu.count: "1"}
    status:
      allocatable: {cpu: "16", memory: 32Gi, nvidia.com/gpu: "1"}
  - apiVersion: v1
    kind: Node
    metadata:
      name: rtx3060
      labels: {nvidia.com/gpu.memory: "12288", nvidia.com/gpu.count: "1"}
    status:
      allocatable: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
