{{- include "sidecar-dns.addDefaults" . }}

{{- /* Takes root, name, namespace and checks, which are calls of the functions in checks/check.sh. */}}
{{- define "sidecar-dns.testPod" }}
{{- $values := .root.Values }}
apiVersion: v1
kind: Pod
metadata:
  {{- /* A mesh's proxy would keep the pod running, and send packets of its own. */}}
  {{- $labels := dict "sidecar.istio.io/inject" "false" }}
  {{- include "sidecar-dns.metadata" (merge (dict "labels" $labels) (pick . "root" "name" "namespace")) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    # A pod that failed stays, for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    linkerd.io/inject: disabled
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsUser: 65532
  {{- with pick $values "imagePullSecrets" "nodeSelector" "tolerations" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- with eq $values.mode "stub" | ternary $values.affinity (include "sidecar-dns.nodeAffinity" $values.affinity | fromJson) }}
  affinity: {{ toJson . }}
  {{- end }}
  containers:
    - name: resolve
      image: {{ quote $values.test.image }}
      command:
        - busybox
        - sh
        - -c
        - {{ .root.Files.Get "checks/check.sh" | toJson }}
        - check
      args:
        {{- range .checks }}
        - {{ trim . | quote }}
        {{- end }}
      env:
        - { name: NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
        - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
        - { name: NODE_IP, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }
      resources:
        requests: { cpu: 10m, memory: 16Mi }
        limits: { cpu: "1", memory: 64Mi }
      {{- include "sidecar-dns.securityContext" list | nindent 6 }}
{{- end }}

{{- /* One whose pods get the cache: the release's own if that is served. */}}
{{- define "sidecar-dns.testNamespace" }}
{{- $pods := .Values.pods | default dict }}
{{- $served := $pods.namespaces | default (list .Release.Namespace "default" "kube-public") }}
{{- range $pods.exceptNamespaces }}
{{- $served = without $served . }}
{{- end }}
{{- .Values.test.namespace | default (has .Release.Namespace $served | ternary .Release.Namespace (first $served)) | default .Release.Namespace }}
{{- end }}

{{- $service := print "kubernetes.default.svc." .Values.clusterDomain "." }}
{{- $zone := print "internal." .Values.clusterName }}
{{- $api := print "api." $zone "." }}
{{- $hasLocalIP := has .Values.mode (list "takeover" "daemonset") }}
{{- $localIP := $hasLocalIP | ternary (include "sidecar-dns.localIP" .) "" }}
{{- $clusterDNS := $hasLocalIP | ternary (include "sidecar-dns.clusterDNS" .) "" }}

{{- if ne .Values.mode "stub" }}
{{- $checks := list (print "resolves " $service " " $localIP) }}
{{- if include "sidecar-dns.attaches" . }}
{{- $intercepted := eq .Values.mode "daemonset" | ternary list (include "sidecar-dns.dnsServiceIPs" . | fromJsonArray) }}
{{- $addresses := concat $intercepted (list $localIP (eq .Values.mode "takeover" | ternary $clusterDNS "")) | compact | uniq | join "," }}
{{- if .Values.observeOnly }}
{{- $checks = append $checks (print "repeat_is_forecast " $service " " (int .Values.httpPort) " " $addresses) }}
{{- else }}
{{- $checks = append $checks (print "repeat_stays_in_pod " $service " " $addresses) }}
{{- end }}
{{- end }}
{{- if and .Values.clusterName (not .Values.observeOnly) }}
{{- $checks = append $checks (print "resolves " $api " " $localIP) }}
{{- if eq .Values.mode "takeover" }}
{{- $checks = append $checks (print "resolves " $api " " $clusterDNS) }}
{{- end }}
{{- end }}
---
{{- $name := print (include "sidecar-dns.name" .) "-test" }}
{{- include "sidecar-dns.testPod" (dict "root" . "name" $name "namespace" (include "sidecar-dns.testNamespace" .) "checks" $checks) }}
{{- end }}

{{- if or (eq .Values.mode "stub") .Values.stub.enabled }}
{{- $stub := print (.Release.Name | trimSuffix "-stub" | replace "." "-") "-stub" }}
{{- /* Kubernetes fills in the Service's address. */}}
{{- $checks := list (print "resolves " $api " $(" ($stub | replace "-" "_" | upper) "_SERVICE_HOST)") }}
{{- /* A Corefile of the user's own may lack the names that this check asks for. */}}
{{- if or (ne .Values.mode "stub") (not .Values.corefile) (contains "stub-check." (print .Values.corefile .Values.extraCorefile)) }}
{{- $checks = append $checks (print "forwards_to_stub " $zone " " $clusterDNS) }}
{{- end }}
{{- $checks = append $checks (print "resolves " $api " " $clusterDNS) }}
---
{{- include "sidecar-dns.testPod" (dict "root" . "name" (print $stub "-test") "checks" $checks) }}
{{- end }}
