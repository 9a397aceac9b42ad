apiVersion: v2
name: shardwright
description: An operator that serves one language model across mismatched nodes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
