{{/* What the stub's pods and the DaemonSet's share. */}}

{{/*
The Corefile is part of the pod, so it changes only with a rollout, and an old pod keeps its own.
Helm would change or delete a ConfigMap under the old pods, even if the new ones never came up.
*/}}
{{- define "sidecar-dns.podMetadata" -}}
{{- $labels := merge (include "sidecar-dns.selector" . | fromYaml) (.Values.podLabels | default dict) (include "sidecar-dns.labels" . | fromYaml) -}}
{{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" (int .Values.httpPort | toString) -}}
{{- $_ := set $annotations "kubectl.kubernetes.io/default-container" "sidecar-dns" }}
{{- $corefile := dict "sidecar-dns/Corefile" (include "sidecar-dns.corefile" .) -}}
labels:
  {{- toYaml $labels | nindent 2 }}
annotations:
  {{- mergeOverwrite $annotations (.Values.podAnnotations | default dict) $corefile | toYaml | nindent 2 }}
{{- end }}

{{/* Takes root, and defaults for the values that have one for each mode. */}}
{{- define "sidecar-dns.podSpec" -}}
{{- $values := .root.Values -}}
serviceAccountName: {{ include "sidecar-dns.name" .root }}
# The node's resolvers: the cluster's would lead back here.
dnsPolicy: Default
{{- with eq $values.mode "stub" | ternary $values.affinity (include "sidecar-dns.nodeAffinity" $values.affinity | fromJson) }}
affinity: {{ toJson . }}
{{- end }}
{{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "topologySpreadConstraints" "imagePullSecrets" }}
{{- with get (hasKey $values $key | ternary $values $.defaults) $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- $profiles := dict }}
{{- range list "seLinuxOptions" "appArmorProfile" }}
{{- if get $values . }}
{{- $_ := set $profiles . (get $values .) }}
{{- end }}
{{- end }}
{{- with $profiles }}
securityContext: {{ toJson . }}
{{- end }}
volumes:
  - name: sidecar-dns-config
    downwardAPI:
      items:
        - path: Corefile
          fieldRef:
            fieldPath: metadata.annotations['sidecar-dns/Corefile']
  {{- if include "sidecar-dns.readsHosts" .root }}
  - name: sidecar-dns-etc
    hostPath: { path: /etc, type: Directory }
  # For a node whose hosts file is a link out of /etc.
  - name: sidecar-dns-hosts
    hostPath: { path: /etc/hosts, type: File }
  # Room for the largest hosts file, and its next version.
  - name: sidecar-dns-hosts-copy
    emptyDir: { sizeLimit: 130Mi }
  {{- end }}
  # For the control socket and the last known endpoints. It outlives a container.
  - name: sidecar-dns-tmp
    emptyDir:
      sizeLimit: 8Mi
  {{- if and $values.podNames (ne $values.mode "stub") }}
  - name: sidecar-dns-cni
    hostPath: { path: /var/lib/cni/results, type: DirectoryOrCreate }
  {{- end }}
  {{- if include "sidecar-dns.attaches" .root }}
  - name: sidecar-dns-netns
    hostPath: { path: {{ quote $values.netnsDir }}, type: DirectoryOrCreate }
  {{- end }}
{{- end }}

{{- define "sidecar-dns.containerImage" -}}
image: {{ include "sidecar-dns.image" . | quote }}
{{- with .Values.image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}

{{/*
Takes root, and `watch` for the container that goes on copying. Only a mount of the whole folder shows a hosts file
that is replaced by a rename, and these containers get that mount because they read no packets.
*/}}
{{- define "sidecar-dns.copyHosts" -}}
- name: {{ .watch | ternary "watch-hosts" "copy-hosts" }}
  {{- include "sidecar-dns.containerImage" .root | nindent 2 }}
  args: [copy-hosts, /node/etc, /copy/hosts, --fallback, /node/hosts{{ if .watch }}, --watch{{ end }}]
  resources:
    requests: { cpu: 1m, memory: 4Mi }
    limits: { cpu: "1", memory: 96Mi }
  volumeMounts:
    - { name: sidecar-dns-etc, mountPath: /node/etc, readOnly: true }
    - { name: sidecar-dns-hosts, mountPath: /node/hosts, readOnly: true }
    - { name: sidecar-dns-hosts-copy, mountPath: /copy }
  {{- include "sidecar-dns.securityContext" list | nindent 2 }}
{{- end }}

{{/* As JSON. */}}
{{- define "sidecar-dns.serverArgs" -}}
{{ concat (list "-conf" "/etc/sidecar-dns/Corefile") (eq .Values.logFormat "json" | ternary (list "--log-format=json") list) | toJson }}
{{- end }}

{{/* Takes root, and defaults for the resources. */}}
{{- define "sidecar-dns.server" -}}
{{- $values := .root.Values -}}
{{ include "sidecar-dns.containerImage" .root }}
env:
  - { name: CLUSTER_NAME, value: {{ quote $values.clusterName }} }
  {{- if ne $values.mode "stub" }}
  - { name: CLUSTER_DOMAIN, value: {{ quote $values.clusterDomain }} }
  # For the metrics' label `pod`. In an upgrade, the old and the new pod have one address.
  - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
  {{- end }}
  {{- if has $values.mode (list "takeover" "daemonset") }}
  - { name: CLUSTER_DNS, value: {{ include "sidecar-dns.clusterDNS" .root | quote }} }
  {{- if ne $values.dnsService "kube-system/kube-dns" }}
  # The address of service://{{ $values.dnsService }} until the API server has answered.
  - { name: {{ base $values.dnsService | upper | replace "-" "_" }}_SERVICE_HOST, value: {{ include "sidecar-dns.clusterDNS" .root | quote }} }
  {{- end }}
  - { name: LOCAL_IP, value: {{ include "sidecar-dns.localIP" .root | quote }} }
  {{- end }}
  - name: NODE_IP
    valueFrom:
      fieldRef:
        fieldPath: status.hostIP
resources:
  {{- range $kind, $defaults := .defaults.resources }}
  {{ $kind }}:
    {{- $chosen := get ($values.resources | default dict) $kind | default dict }}
    {{- range $name := keys $defaults $chosen | uniq | sortAlpha }}
    {{- with get (hasKey $chosen $name | ternary $chosen $defaults) $name }}
    {{ $name }}: {{ quote . }}
    {{- end }}
    {{- end }}
  {{- end }}
volumeMounts:
  - { name: sidecar-dns-config, mountPath: /etc/sidecar-dns, readOnly: true }
  {{- if include "sidecar-dns.readsHosts" .root }}
  - { name: sidecar-dns-hosts-copy, mountPath: /node/etc, readOnly: true }
  {{- end }}
  - { name: sidecar-dns-tmp, mountPath: /tmp }
  {{- if and $values.podNames (ne $values.mode "stub") }}
  - { name: sidecar-dns-cni, mountPath: /var/lib/cni/results, readOnly: true }
  {{- end }}
  {{- if include "sidecar-dns.attaches" .root }}
  - { name: sidecar-dns-netns, mountPath: /var/run/netns, readOnly: true, mountPropagation: HostToContainer }
  {{- end }}
{{- end }}
