{{- define "sidecar-dns.podMonitor" }}
{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "sidecar-dns.metadata" (dict "root" . "labels" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "sidecar-dns.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - interval: {{ .Values.podMonitor.interval }}
      {{- if eq .Values.mode "stub" }}
      port: metrics
      {{- else }}
      # In an upgrade, two pods' targets lead to one server, which names its own pod. That makes their series one.
      honorLabels: true
      {{- end }}
      relabelings:
        - { sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node }
        {{- if ne .Values.mode "stub" }}
        # The DaemonSet can declare no port, so each container is a target without one.
        - { sourceLabels: [__meta_kubernetes_pod_container_name], regex: sidecar-dns, action: keep }
        - { sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", replacement: "$1:{{ int .Values.httpPort }}", targetLabel: __address__ }
        - { sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", replacement: "[$1]:{{ int .Values.httpPort }}", targetLabel: __address__ }
        {{- end }}
{{- end }}
{{- end }}

{{- include "sidecar-dns.eachWorkload" (dict "root" . "template" "sidecar-dns.podMonitor") }}
