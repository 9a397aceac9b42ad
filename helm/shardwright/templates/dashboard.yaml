{{- $values := (.Values.monitoring).dashboard | default dict }}
{{- if $values.enabled }}
{{- $labels := $values.labels | default (dict "grafana_dashboard" "1") }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "shardwright.monitoring" (list $ "dashboard" $values.namespace $labels) | nindent 2 }}
data:
  shardwright.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
