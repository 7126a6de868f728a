{{- if .Values.dashboard.enabled -}}
{{- $dashboards := .Files.Glob "dashboards/*.json" }}
{{- if not $dashboards }}
{{- fail "dashboard.enabled is set, but the chart has no dashboards/*.json" }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $name := print (include "sidecar-dns.name" .) "-dashboard" }}
  {{- include "sidecar-dns.metadata" (dict "root" . "name" $name "labels" .Values.dashboard.labels) | nindent 2 }}
data:
  {{- $dashboards.AsConfig | nindent 2 }}
{{- end }}
