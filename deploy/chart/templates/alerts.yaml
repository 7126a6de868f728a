{{- if .Values.alerts.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "sidecar-dns.metadata" (dict "root" . "labels" .Values.alerts.labels) | nindent 2 }}
spec:
  {{- /* alerts is a link to deploy/alerts. `helm package` copies what it points to. */}}
  {{- .Files.Get "alerts/rules.yaml" | required "the chart's link to deploy/alerts is broken" | nindent 2 }}
{{- end }}
