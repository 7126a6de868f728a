{{- include "sidecar-dns.addDefaults" . }}
{{- $name := include "sidecar-dns.name" . -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "sidecar-dns.metadata" (dict "root" . "name" (print $name "-test")) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    # A pod that failed stays, for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsUser: 65532
  {{- with pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: resolve
      image: {{ quote .Values.test.image }}
      command:
        - busybox
        - sh
        - -c
        # The exit code would be 0 for a name without addresses. kube-proxy may be a moment behind.
        - |
          resolve() {
            for attempt in 1 2 3 4 5; do
              reply=$(busybox nslookup "$@" 2>&1)
              echo "$reply"
              case $reply in *Name:*) return ;; esac
              busybox sleep 1
            done
            exit 1
          }
          {{- $node := "" }}
          {{- if has .Values.mode (list "takeover" "daemonset") }}
          {{- $node = include "sidecar-dns.localIP" . }}
          {{- end }}
          {{- $api := print "api.internal." .Values.clusterName "." }}
          resolve kubernetes.default.svc.{{ .Values.clusterDomain }}. {{ $node }}
          {{- if and .Values.clusterName (ne .Values.mode "stub") }}
          resolve {{ $api }} {{ $node }}
          {{- end }}
          {{- if and .Values.clusterName (eq .Values.mode "takeover") }}
          resolve {{ $api }} {{ include "sidecar-dns.clusterDNS" . }}
          {{- end }}
          {{- if or (eq .Values.mode "stub") .Values.stub.enabled }}
          resolve {{ $api }} "${{ .Release.Name | trimSuffix "-stub" | replace "." "-" | replace "-" "_" | upper }}_STUB_SERVICE_HOST"
          {{- end }}
      resources:
        requests: { cpu: 10m, memory: 16Mi }
        limits: { cpu: "1", memory: 64Mi }
      {{- include "sidecar-dns.securityContext" list | nindent 6 }}
