{{/* With the release name sidecar-dns, the objects are named as in the kustomizations. */}}
{{- define "sidecar-dns.name" -}}
{{- $suffix := eq .Values.mode "stub" | ternary "-stub" "-node" -}}
{{ .Release.Name | trimSuffix $suffix | replace "." "-" }}{{ $suffix }}
{{- end }}

{{/* `helm upgrade --reuse-values` leaves out the defaults of values that the installed release lacks. */}}
{{- define "sidecar-dns.addDefaults" -}}
{{- $cache := dict "size" 9984 "ttl" 30 "denialSize" 9984 "denialTTL" 5 }}
{{- $defaults := dict "stub" (dict "enabled" false) "cache" $cache "outsideNames" "cluster" "httpPort" 9254 "pods" dict "logFormat" "text" }}
{{- $_ := merge .Values $defaults (dict "dnsService" "kube-system/kube-dns" "netnsDir" "/var/run/netns") }}
{{- /* Another Service may lead to another CoreDNS, of which kube-system/coredns says nothing. */}}
{{- $_ := merge .Values (dict "dnsConfigMap" (eq .Values.dnsService "kube-system/kube-dns" | ternary "kube-system/coredns" .Values.dnsService)) }}
{{- /* `merge` would take false for absent. */}}
{{- range list "serviceWatch" "podNames" "retries" }}
{{- $_ := set $.Values . (hasKey $.Values . | ternary (get $.Values .) true) }}
{{- end }}
{{- end }}

{{/* Takes root and a template's name, and runs that for each workload: the mode's, and a stub beside it. */}}
{{- define "sidecar-dns.eachWorkload" -}}
{{ include "sidecar-dns.addDefaults" .root }}
{{- include .template .root }}
{{- if and .root.Values.stub.enabled (ne .root.Values.mode "stub") }}
{{- /* These are about the node's server. */}}
{{- $values := omit .root.Values "nodeSelector" "tolerations" "priorityClassName" "resources" "affinity" }}
{{- $_ := set $values "nodeSelector" (merge dict (.root.Values.stub.nodeSelector | default dict) (dict "kubernetes.io/os" "linux")) }}
{{- range $key, $value := pick .root.Values.stub "tolerations" "affinity" "priorityClassName" }}
{{- $_ := set $values $key $value }}
{{- end }}
{{- $_ := set $values "mode" "stub" }}
{{- range list "corefile" "extraCorefile" "extraDirectives" }}
{{- $_ := set $values . "" }}
{{- end }}
---
{{ include .template (merge (dict "Values" $values) (pick .root "Release" "Chart")) }}
{{- end }}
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

{{/* As JSON. It is empty if Helm only renders the chart, or there is no such Service. */}}
{{- define "sidecar-dns.dnsServiceIPs" -}}
{{- $parts := splitList "/" .Values.dnsService -}}
{{ lookup "v1" "Service" (first $parts) (last $parts) | dig "spec" "clusterIPs" list | toJson }}
{{- end }}

{{- define "sidecar-dns.clusterDNS" -}}
{{ .Values.clusterDNS | default (include "sidecar-dns.dnsServiceIPs" . | fromJsonArray | first) | default "" }}
{{- end }}

{{/*
The stub's address, if it can be known before the Service is made. An add-on takes a free one just after kube-dns's,
since Kubernetes keeps the first addresses of the range for Services that ask for one.
*/}}
{{- define "sidecar-dns.stubIP" -}}
{{- $name := print (.Release.Name | trimSuffix "-stub" | replace "." "-") "-stub" }}
{{- $address := .Values.service.clusterIP | default (lookup "v1" "Service" .Release.Namespace $name | dig "spec" "clusterIP" "") }}
{{- if and (not $address) .Values.stub.enabled }}
{{- $kubeDNS := include "sidecar-dns.dnsServiceIPs" . | fromJsonArray | first | default "" }}
{{- if regexMatch "(\\.10|::a)$" $kubeDNS }}
{{- $taken := list }}
{{- range (lookup "v1" "Service" "" "").items }}
{{- $taken = concat $taken (dig "spec" "clusterIPs" list .) }}
{{- end }}
{{- range contains ":" $kubeDNS | ternary (list "f" "e" "d" "c" "b") (list "15" "14" "13" "12" "11") }}
{{- $candidate := regexReplaceAll "(10|a)$" $kubeDNS . }}
{{- $address = has $candidate $taken | ternary $address $candidate }}
{{- end }}
{{- end }}
{{- end }}
{{- $address }}
{{- end }}

{{/* Fargate's nodes and virtual nodes run no DaemonSets, so a pod would stay Pending there. */}}
{{- define "sidecar-dns.realNodes" -}}
- { key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate] }
- { key: type, operator: NotIn, values: [virtual-kubelet] }
{{- end }}

{{/* Takes an affinity, and gives it as JSON with realNodes in each of its alternatives. */}}
{{- define "sidecar-dns.nodeAffinity" -}}
{{- $affinity := deepCopy (. | default dict) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := list }}
{{- range dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity | default (list dict) }}
{{- $all := concat (.matchExpressions | default list) (include "sidecar-dns.realNodes" . | fromYamlArray) }}
{{- $terms = append $terms (set . "matchExpressions" $all) }}
{{- end }}
{{- $nodes := set ($affinity.nodeAffinity | default dict) $required (dict "nodeSelectorTerms" $terms) }}
{{- set $affinity "nodeAffinity" $nodes | toJson }}
{{- end }}

{{/* Nonempty if the server attaches to pods. */}}
{{- define "sidecar-dns.attaches" -}}
{{ if or (has .Values.mode (list "transparent" "takeover")) (and (eq .Values.mode "daemonset") .Values.kernelCache) }}true{{ end }}
{{- end }}

{{/* Nonempty if the server reads the node's hosts file. */}}
{{- define "sidecar-dns.readsHosts" -}}
{{ if and .Values.hostsFile .Values.clusterName }}true{{ end }}
{{- end }}

{{/*
Nonempty if the pods have the chart's own PriorityClass. In the other modes pods ask localIP, and may have no DNS
without our pod, so that pod stays critical.
*/}}
{{- define "sidecar-dns.hasOwnPriority" -}}
{{ if and (has .Values.mode (list "stub" "transparent")) (not (hasKey .Values "priorityClassName")) }}true{{ end }}
{{- end }}

{{/* Nonempty if the search shortcut depends on CoreDNS's Corefile. Without serviceWatch, it could never be on. */}}
{{- define "sidecar-dns.readsCorefile" -}}
{{ if and (ne .Values.mode "stub") .Values.serviceWatch (eq (toString .Values.searchShortcut) "auto") }}true{{ end }}
{{- end }}

{{- define "sidecar-dns.localIP" -}}
{{ .Values.localIP | default (contains ":" (include "sidecar-dns.clusterDNS" .) | ternary "fd00:90de:d95::2" "169.254.20.11") }}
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
