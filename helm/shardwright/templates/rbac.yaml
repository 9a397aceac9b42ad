apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "shardwright.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "shardwright.metadata" . | nindent 2 }}
rules:
  - apiGroups: [shardwright.dev]
    resources: [inferenceclusters]
    verbs: [list, watch]
  - apiGroups: [shardwright.dev]
    resources: [inferenceclusters/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # Listed to count what others hold; deleted to restart a frozen worker.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  # For the access modes of a pvc:// source.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # For each model's certificate. None can be read.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "shardwright.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "shardwright.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "shardwright.name" . }}
    namespace: {{ .Release.Namespace | quote }}
