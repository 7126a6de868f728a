{{- define "sidecar-dns.stubDefaults" }}
priorityClassName: {{ include "sidecar-dns.name" . }}
tolerations:
  - { key: CriticalAddonsOnly, operator: Exists }
topologySpreadConstraints:
  {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "sidecar-dns.selector" $ | nindent 8 }}
  {{- end }}
resources:
  requests: { cpu: 10m, memory: 16Mi }
  limits: { cpu: "1", memory: 64Mi }
{{- end }}

{{- define "sidecar-dns.stub" }}
{{- if eq .Values.mode "stub" }}
{{- $pod := dict "root" . "defaults" (include "sidecar-dns.stubDefaults" . | fromYaml) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sidecar-dns.metadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  # A new pod that fails soon after it is ready stops the rollout.
  minReadySeconds: 10
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels:
      {{- include "sidecar-dns.selector" . | nindent 6 }}
  template:
    metadata:
      {{- include "sidecar-dns.podMetadata" . | nindent 6 }}
    spec:
      {{- include "sidecar-dns.podSpec" $pod | nindent 6 }}
      {{- if include "sidecar-dns.readsHosts" . }}
      initContainers:
        {{- include "sidecar-dns.copyHosts" (dict "root" . "watch" false) | nindent 8 }}
      {{- end }}
      containers:
        - name: sidecar-dns
          args: {{ include "sidecar-dns.serverArgs" . }}
          {{- include "sidecar-dns.server" $pod | nindent 10 }}
          ports:
            - { name: dns, containerPort: 1053, protocol: UDP }
            - { name: dns-tcp, containerPort: 1053, protocol: TCP }
            - { name: metrics, containerPort: {{ int .Values.httpPort }} }
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: metrics }
          {{- include "sidecar-dns.securityContext" list | nindent 10 }}
        {{- if include "sidecar-dns.readsHosts" . }}
        {{- include "sidecar-dns.copyHosts" (dict "root" . "watch" true) | nindent 8 }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "sidecar-dns.metadata" (dict "root" .) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "sidecar-dns.selector" . | nindent 6 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sidecar-dns.metadata" (dict "root" . "labels" (include "sidecar-dns.selector" . | fromYaml)) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .Values.stub.enabled | ternary (include "sidecar-dns.stubIP" .) .Values.service.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  selector:
    {{- include "sidecar-dns.selector" . | nindent 4 }}
  ports:
    - { name: dns, port: 53, targetPort: 1053, protocol: UDP }
    - { name: dns-tcp, port: 53, targetPort: 1053, protocol: TCP }
    - { name: metrics, port: {{ int .Values.httpPort }}, targetPort: metrics }
{{- end }}
{{- end }}

{{- include "sidecar-dns.eachWorkload" (dict "root" . "template" "sidecar-dns.stub") }}
