{{- include "sidecar-dns.addDefaults" . }}
{{- define "sidecar-dns.nodeDefaults" }}
priorityClassName: {{ include "sidecar-dns.hasOwnPriority" . | empty | ternary "system-node-critical" (include "sidecar-dns.name" .) }}
tolerations:
  - operator: Exists
resources:
  requests: { cpu: 25m, memory: 32Mi }
  limits: { cpu: "1", memory: 128Mi }
{{- end }}

{{- if ne .Values.mode "stub" }}
{{- $pod := dict "root" . "defaults" (include "sidecar-dns.nodeDefaults" . | fromYaml) }}
{{- $isTakeover := eq .Values.mode "takeover" }}
{{- $hasLocalIP := ne .Values.mode "transparent" }}
{{- $readsHosts := include "sidecar-dns.readsHosts" . }}
{{- /* On every address, our port would keep kubespray's node cache from starting. */}}
{{- $args := concat (include "sidecar-dns.serverArgs" . | fromJsonArray) (list "--http-ip=$(NODE_IP)" "--http-ip=127.0.0.1") }}
{{- $setup := list }}
{{- /* For reading pods' names. The server itself gives it up. */}}
{{- $capabilities := .Values.podNames | ternary (list "DAC_OVERRIDE") list }}
{{- if $hasLocalIP }}
{{- $fallback := $isTakeover | ternary (list "--intercept" (include "sidecar-dns.clusterDNS" .)) list }}
{{- $setup = concat (list "setup-node" (include "sidecar-dns.localIP" .)) $fallback }}
{{- $args = concat $args $fallback }}
{{- $capabilities = append $capabilities "NET_BIND_SERVICE" }}
{{- end }}
{{- if eq .Values.mode "daemonset" }}
{{- range .Values.kernelCache }}
{{- $args = append $args (print "--kernel-cache=" .) }}
{{- end }}
{{- else }}
{{- $args = concat $args (list "--intercept" .Values.dnsService) }}
{{- if not .Values.retries }}
{{- $args = append $args "--retries=false" }}
{{- end }}
{{- end }}
{{- if .Values.observeOnly }}
{{- $args = append $args "--observe-only" }}
{{- end }}
{{- range $flag, $namespaces := dict "--pod-namespaces" .Values.pods.namespaces "--except-pod-namespaces" .Values.pods.exceptNamespaces }}
{{- if $namespaces }}
{{- $args = append $args (print $flag "=" (join "," $namespaces)) }}
{{- end }}
{{- end }}
{{- if include "sidecar-dns.attaches" . }}
{{- /* Only a process that reads no packet keeps them. */}}
{{- $capabilities = concat $capabilities (list "SYS_ADMIN" "NET_ADMIN" "NET_RAW" "BPF") }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "sidecar-dns.metadata" (dict "root" .) | nindent 2 }}
spec:
  # A new pod that fails soon after it is ready stops the rollout.
  minReadySeconds: 5
  {{- with .Values.updateStrategy }}
  updateStrategy: {{ toJson . }}
  {{- else }}
  # The old pod stops only once the new one serves beside it.
  updateStrategy:
    rollingUpdate: { maxSurge: 10%, maxUnavailable: 0 }
  {{- end }}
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
      {{- if or $hasLocalIP $readsHosts }}
      initContainers:
      {{- end }}
        {{- if $hasLocalIP }}
        - name: setup-node
          {{- include "sidecar-dns.containerImage" . | nindent 10 }}
          args: {{ toJson $setup }}
          resources:
            requests: { cpu: 10m, memory: 16Mi }
            limits: { cpu: "1", memory: 64Mi }
          {{- include "sidecar-dns.securityContext" (list "NET_ADMIN") | nindent 10 }}
        {{- end }}
        {{- if $readsHosts }}
        {{- include "sidecar-dns.copyHosts" (dict "root" . "watch" false) | nindent 8 }}
        {{- end }}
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
            httpGet: { path: /health, port: {{ int .Values.httpPort }} }
            {{- if $isTakeover }}
            # While a server hangs, our own names do not resolve.
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
            terminationGracePeriodSeconds: 2
          # The server does not listen while another program has its address, and may rightly wait for ever.
          startupProbe:
            httpGet: { path: /health, port: {{ int .Values.httpPort }} }
            periodSeconds: 1
            failureThreshold: 100000000
            {{- end }}
          {{- include "sidecar-dns.securityContext" $capabilities | nindent 10 }}
        {{- if $hasLocalIP }}
        # Puts back what is removed from the node. It reads no packets.
        - name: watch-node
          {{- include "sidecar-dns.containerImage" . | nindent 10 }}
          args: {{ append $setup "--watch" | toJson }}
          resources:
            requests: { cpu: 1m, memory: 8Mi }
            limits: { cpu: "1", memory: 64Mi }
          {{- include "sidecar-dns.securityContext" (list "NET_ADMIN") | nindent 10 }}
        {{- end }}
        {{- if $readsHosts }}
        {{- include "sidecar-dns.copyHosts" (dict "root" . "watch" true) | nindent 8 }}
        {{- end }}
{{- end }}
