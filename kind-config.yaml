# Three workers with unequal memory, so that a split is uneven.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: shardwright
nodes:
  - role: control-plane
  - role: worker
    labels:
      shardwright.dev/memory: 450Mi
  - role: worker
    labels:
      shardwright.dev/memory: 350Mi
  - role: worker
    labels:
      shardwright.dev/memory: 300Mi
