{{- define "sidecar-dns.rbac" }}
{{- $name := include "sidecar-dns.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sidecar-dns.metadata" (dict "root" .) | nindent 2 }}
{{- /* The API server's own EndpointSlice is in default; those that kOps labels are in kube-system. */}}
{{- $roles := dict }}
{{- if .Values.clusterName }}
{{- $roles = dict "default" (regexReplaceAll "-(stub|node)$" $name "-apiserver-$1") "kube-system" $name }}
{{- end }}
{{- $dns := ne .Values.mode "stub" | ternary (splitList "/" .Values.dnsService) list }}
{{- with $dns }}
{{- $roles = merge $roles (dict (first .) $name) }}
{{- end }}
{{- $withSlices := keys $roles }}
{{- $corefile := empty (include "sidecar-dns.readsCorefile" .) | ternary list (splitList "/" .Values.dnsConfigMap) }}
{{- with $corefile }}
{{- $roles = merge $roles (dict (first .) $name) }}
{{- end }}
{{- range $namespace, $role := $roles }}
{{- $metadata := include "sidecar-dns.metadata" (dict "root" $ "name" $role "namespace" $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
rules:
  {{- if has $namespace $withSlices }}
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  {{- end }}
  {{- if eq $namespace (first $dns | toString) }}
  - apiGroups: [""]
    resources: [services]
    resourceNames: [{{ last $dns | quote }}]
    verbs: [list, watch]
  {{- end }}
  {{- if eq $namespace (first $corefile | toString) }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ last $corefile | quote }}]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ quote $.Release.Namespace }}
{{- end }}
{{- if and $dns .Values.serviceWatch }}
{{- $metadata := omit (include "sidecar-dns.metadata" (dict "root" .) | fromYaml) "namespace" | toYaml }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumnetworkpolicies, ciliumclusterwidenetworkpolicies]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ quote .Release.Namespace }}
{{- end }}
{{- end }}

{{- include "sidecar-dns.eachWorkload" (dict "root" . "template" "sidecar-dns.rbac") }}
