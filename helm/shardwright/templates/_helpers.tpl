{{- define "shardwright.name" -}}
{{ .Release.Name | trunc 54 | trimSuffix "-" }}-operator
{{- end }}

{{- define "shardwright.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "shardwright.selector" -}}
app.kubernetes.io/name: shardwright
app.kubernetes.io/component: operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "shardwright.metadata" -}}
name: {{ include "shardwright.name" . }}
labels:
  {{- include "shardwright.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- /* Takes the chart's context, the end of a name, a namespace, and labels that win over ours. */}}
{{- define "shardwright.monitoring" -}}
{{- $root := index . 0 -}}
{{- $ours := dict "app.kubernetes.io/name" "shardwright" "app.kubernetes.io/instance" $root.Release.Name "app.kubernetes.io/managed-by" $root.Release.Service -}}
name: {{ $root.Release.Name }}-{{ index . 1 }}
namespace: {{ index . 2 | default $root.Release.Namespace | quote }}
labels: {{ merge dict (index . 3 | default dict) $ours | toJson }}
{{- end }}
