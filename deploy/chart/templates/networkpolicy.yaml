{{- define "sidecar-dns.networkPolicy" }}
{{- with .Values.networkPolicy }}
{{- if and .enabled (eq $.Values.mode "stub") -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "sidecar-dns.metadata" (dict "root" $) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "sidecar-dns.selector" $ | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    # From anywhere: NodeLocal DNSCache asks from the nodes, which no selector matches.
    - ports:
        - { port: 1053, protocol: UDP }
        - { port: 1053, protocol: TCP }
    - ports:
        - { port: {{ int $.Values.httpPort }}, protocol: TCP }
      {{- with .metricsFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
  egress:
    - ports:
        {{- range .apiServerPorts }}
        - { port: {{ . }}, protocol: TCP }
        {{- end }}
    # The node's resolvers, for the zone's other names.
    - ports:
        - { port: 53, protocol: UDP }
        - { port: 53, protocol: TCP }
    {{- with .extraEgress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- include "sidecar-dns.eachWorkload" (dict "root" . "template" "sidecar-dns.networkPolicy") }}
