{{/* Finds clusters whose pods do not ask the DNS Service, so that the transparent cache would see no query. */}}

{{/* Takes a node and a selector. Nonempty if the node has the selector's labels. */}}
{{- define "sidecar-dns.selects" -}}
{{- $selects := "true" }}
{{- range $key, $value := .selector }}
{{- if ne $value (dig "metadata" "labels" $key "" $.node) }}
{{- $selects = "" }}
{{- end }}
{{- end }}
{{- $selects }}
{{- end }}

{{/* Says whom pods ask, if that is another resolver on every node that the release would run on. */}}
{{- define "sidecar-dns.otherResolver" -}}
{{- $serviceIPs := include "sidecar-dns.dnsServiceIPs" . | fromJsonArray }}
{{- $resolvers := list }}

{{- range $other := (lookup "apps/v1" "DaemonSet" "" "").items }}
{{- $pod := $other.spec.template.spec }}
{{- range $pod.containers }}
{{- /* A node cache that holds the Service's address is no obstacle: pods ask that address, and we answer before it. */}}
{{- $words := regexSplit "[ ,=]" (concat (.command | default list) (.args | default list) | join " ") -1 }}
{{- $holdsService := false }}
{{- range $serviceIPs }}
{{- $holdsService = or $holdsService (and $pod.hostNetwork (has . $words)) }}
{{- end }}
{{- if and (eq .name "node-cache") (not $holdsService) }}
{{- $cause := printf "pods' queries go to the node cache %s/%s at an address of its own. Turn that cache off first, or replace it with mode takeover" $other.metadata.namespace $other.metadata.name }}
{{- $resolvers = append $resolvers (dict "selector" $pod.nodeSelector "cause" $cause) }}
{{- end }}
{{- end }}
{{- end }}

{{- $cause := "pods ask AKS's LocalDNS, which is a cache on their node already" }}
{{- $resolvers = append $resolvers (dict "selector" (dict "kubernetes.azure.com/localdns-state" "enabled") "cause" $cause) }}

{{- if lookup "coordination.k8s.io/v1" "Lease" "kube-system" "clouddns-lock" }}
{{- $cause := "the Lease kube-system/clouddns-lock suggests that pods ask GKE's Cloud DNS, and not the DNS Service" }}
{{- $resolvers = prepend $resolvers (dict "selector" dict "cause" $cause) }}
{{- end }}

{{- $causes := list }}
{{- range $node := (lookup "v1" "Node" "" "").items }}
{{- $isReal := true }}
{{- range include "sidecar-dns.realNodes" . | fromYamlArray }}
{{- $isReal = and $isReal (not (has (dig "metadata" "labels" .key "" $node) .values)) }}
{{- end }}
{{- if and $isReal (include "sidecar-dns.selects" (dict "node" $node "selector" $.Values.nodeSelector)) }}
{{- $cause := "" }}
{{- range $resolvers }}
{{- if and (not $cause) (include "sidecar-dns.selects" (dict "node" $node "selector" .selector)) }}
{{- $cause = .cause }}
{{- end }}
{{- end }}
{{- $causes = append $causes $cause }}
{{- end }}
{{- end }}
{{- if and $causes (not (has "" $causes)) }}
{{- first $causes }}
{{- end }}
{{- end }}
