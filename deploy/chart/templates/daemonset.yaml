{{- define "sidecar-dns.nodeDefaults" }}
priorityClassName: system-node-critical
tolerations:
  - operator: Exists
resources:
  requests: { cpu: 25m, memory: 32Mi }
  limits: { cpu: "1", memory: 128Mi }
{{- end }}

{{- if ne .Values.mode "stub" }}
{{- $pod := dict "root" . "defaults" (include "sidecar-dns.nodeDefaults" . | fromYaml) }}
{{- $isTakeover := eq .Values.mode "takeover" }}
{{- $intercept := $isTakeover | ternary (list "--intercept" .Values.clusterDNS) list }}
{{- $setup := concat (list "setup-node" (include "sidecar-dns.localIP" .)) $intercept }}
{{- $args := list "-conf" "/etc/sidecar-dns/Corefile" }}
{{- $capabilities := list "NET_BIND_SERVICE" }}
{{- with .Values.kernelCache }}
{{- range . }}
{{- $args = append $args (print "--kernel-cache=" .) }}
{{- end }}
{{- $capabilities = concat $capabilities (list "BPF" "NET_ADMIN") }}
{{- end }}
{{- if $isTakeover }}
{{- $args = concat $args $intercept }}
{{- $capabilities = append $capabilities "NET_RAW" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "sidecar-dns.metadata" (dict "root" .) | nindent 2 }}
spec:
  # A new pod that fails soon after it is ready stops the rollout.
  minReadySeconds: 5
  # The old pod stops only once the new one serves beside it.
  updateStrategy:
    rollingUpdate: { maxSurge: 10%, maxUnavailable: 0 }
  selector:
    matchLabels:
      {{- include "sidecar-dns.selector" . | nindent 6 }}
  template:
    metadata:
      {{- include "sidecar-dns.podMetadata" . | nindent 6 }}
    spec:
      {{- include "sidecar-dns.podSpec" $pod | nindent 6 }}
      hostNetwork: true
      {{- if $isTakeover }}
      # Or a Corefile from NodeLocal DNSCache would forward to its kube-dns-upstream Service, which goes with it.
      enableServiceLinks: false
      {{- end }}
      initContainers:
        - name: setup-node
          {{- include "sidecar-dns.containerImage" . | nindent 10 }}
          args: {{ toJson $setup }}
          resources:
            requests: { cpu: 10m, memory: 16Mi }
            limits: { cpu: "1", memory: 64Mi }
          {{- include "sidecar-dns.securityContext" (list "NET_ADMIN") | nindent 10 }}
      containers:
        # No ports are declared: they would become host ports, and keep the new pod off the node.
        - name: sidecar-dns
          args: {{ toJson $args }}
          {{- include "sidecar-dns.server" $pod | nindent 10 }}
          # Over HTTP, the old pod could answer for the new one. The control socket is this pod's own.
          readinessProbe:
            exec:
              command: [/sidecar-dns, status]
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: 9254 }
            {{- if $isTakeover }}
            # A hung server keeps its sockets, and so the queries, until it is killed.
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
            terminationGracePeriodSeconds: 2
          # The server listens only once it has taken over, and may rightly wait for ever.
          startupProbe:
            httpGet: { path: /health, port: 9254 }
            periodSeconds: 1
            failureThreshold: 100000000
            {{- end }}
          {{- include "sidecar-dns.securityContext" $capabilities | nindent 10 }}
        # Puts back what is removed from the node. It reads no packets.
        - name: watch-node
          {{- include "sidecar-dns.containerImage" . | nindent 10 }}
          args: {{ append $setup "--watch" | toJson }}
          resources:
            requests: { cpu: 1m, memory: 8Mi }
            limits: { cpu: "1", memory: 64Mi }
          {{- include "sidecar-dns.securityContext" (list "NET_ADMIN") | nindent 10 }}
{{- end }}
