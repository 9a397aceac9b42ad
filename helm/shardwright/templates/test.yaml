apiVersion: v1
kind: Pod
metadata:
  name: {{ include "shardwright.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    app.kubernetes.io/name: shardwright
    app.kubernetes.io/component: test
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "shardwright.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "shardwright.container" . | nindent 6 }}
      command: [python, -m, shardwright_operator.kube.check]
      env:
        {{- include "shardwright.installation" . | nindent 8 }}
