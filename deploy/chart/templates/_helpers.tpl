{{/* With the release name sidecar-dns, the objects are named as in the kustomizations. */}}
{{- define "sidecar-dns.name" -}}
{{- $suffix := eq .Values.mode "stub" | ternary "-stub" "-node" -}}
{{ .Release.Name | trimSuffix $suffix | replace "." "-" }}{{ $suffix }}
{{- end }}

{{- define "sidecar-dns.selector" -}}
k8s-app: {{ include "sidecar-dns.name" . }}
{{- end }}

{{- define "sidecar-dns.labels" -}}
app.kubernetes.io/name: sidecar-dns
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes root, and optionally name, namespace and labels. */}}
{{- define "sidecar-dns.metadata" -}}
name: {{ .name | default (include "sidecar-dns.name" .root) }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
labels:
  {{- merge dict (.labels | default dict) (include "sidecar-dns.labels" .root | fromYaml) | toYaml | nindent 2 }}
{{- end }}

{{- define "sidecar-dns.image" -}}
{{- with .Values.image -}}
{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}
{{- end }}
{{- end }}

{{- define "sidecar-dns.localIP" -}}
{{ .Values.localIP | default (contains ":" .Values.clusterDNS | ternary "fd00:90de:d95::2" "169.254.20.11") }}
{{- end }}

{{/* Takes the list of capabilities to add. */}}
{{- define "sidecar-dns.securityContext" -}}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: {{ toJson . }}
    {{- end }}
  seccompProfile:
    type: RuntimeDefault
{{- end }}
