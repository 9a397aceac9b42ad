{{- $rbac := .Values.rbac | default dict }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "shardwright.name" . }}-view
  labels:
    {{- include "shardwright.selector" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: {{ dig "aggregateToView" true $rbac | quote }}
rules:
  - apiGroups: [shardwright.dev]
    resources: [inferenceclusters, inferenceclusters/status, inferenceclusters/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "shardwright.name" . }}-edit
  labels:
    {{- include "shardwright.selector" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: {{ dig "aggregateToEdit" false $rbac | quote }}
rules:
  # Not status, from which the operator makes pods.
  - apiGroups: [shardwright.dev]
    resources: [inferenceclusters, inferenceclusters/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
