{{- $values := (.Values.monitoring).rules | default dict }}
{{- if $values.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "shardwright.monitoring" (list $ "alerts" "" $values.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
