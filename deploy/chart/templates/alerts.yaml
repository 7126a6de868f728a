{{- if .Values.alerts.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "sidecar-dns.metadata" (dict "root" . "labels" .Values.alerts.labels) | nindent 2 }}
spec:
  {{- .Files.Get "alerts/rules.yaml" | required "alerts.enabled is set, but the chart has no alerts/rules.yaml" | nindent 2 }}
{{- end }}
