apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "shardwright.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: 1
  # The old one is told to stop first. Recreate would also wait for it, for ever if its node is dead.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "shardwright.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shardwright.selector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "shardwright.name" . }}
      terminationGracePeriodSeconds: 1
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "shardwright.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, shardwright_operator]
          env:
            - name: SHARDWRIGHT_IMAGE
              value: {{ include "shardwright.image" . | quote }}
            - name: SHARDWRIGHT_GPU_IMAGES
              value: {{ .Values.gpuImages | default dict | toJson | quote }}
            {{- /* An upgrade with --reuse-values from a chart without a cache has no such values. */}}
            {{- with .Values.cache | default (dict "enabled" true "size" "100Gi") }}
            {{- if .enabled }}
            - name: SHARDWRIGHT_CACHE_VOLUME
              value: {{ .volume | default (dict "emptyDir" dict) | toJson | quote }}
            - name: SHARDWRIGHT_CACHE_SIZE
              value: {{ .size | toString | quote }}
            {{- end }}
            {{- end }}
            - name: SHARDWRIGHT_PULL_POLICY
              value: {{ .Values.image.pullPolicy | quote }}
            - name: SHARDWRIGHT_PULL_SECRETS
              value: "{{ range .Values.imagePullSecrets }}{{ .name }},{{ end }}"
            - name: HF_ENDPOINT
              value: {{ .Values.hfEndpoint | quote }}
            - name: SHARDWRIGHT_LOG_FORMAT
              value: {{ (.Values.logs).format | default "text" | quote }}
            - name: SHARDWRIGHT_LOG_LEVEL
              value: {{ (.Values.logs).level | default "info" | quote }}
          ports:
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 8081}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
