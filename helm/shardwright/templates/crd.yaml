{{- /* A template, because Helm never upgrades what is in a chart's crds folder. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/inferenceclusters.yaml" }}
{{- end }}
