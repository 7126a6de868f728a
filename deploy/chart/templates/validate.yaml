{{- include "sidecar-dns.addDefaults" . }}
{{- /* Mistakes that a schema could not explain, such as those that span several values. */}}
{{- with .Values }}

{{- $_ := required "image.repository is required: no image is published, so name the one that you pushed" .image.repository }}
{{- $hasStub := or (eq .mode "stub") .stub.enabled }}
{{- if and $hasStub (not .clusterName) }}
{{- fail "clusterName is required for the stub: give it as `kops get clusters` prints it" }}
{{- end }}

{{- $generated := dict "dns64" .dns64.enabled "searchShortcut" (eq (toString .searchShortcut) "true") "outsideNames" (eq .outsideNames "node") }}
{{- range $name, $isSet := merge (dict "extraDirectives" .extraDirectives) $generated }}
{{- if and $isSet $.Values.corefile }}
{{- fail (printf "%s changes the generated Corefile, which corefile replaces: write it there" $name) }}
{{- end }}
{{- end }}

{{- $present := eq .mode "stub" | ternary "errors|prometheus|ready|loop|endpoints" "errors|prometheus|ready|loop" }}
{{- with regexFind (printf "(?m)^\\s*(%s)(\\s|$)" $present) .extraDirectives }}
{{- fail (printf "extraDirectives has `%s`, which the generated Corefile has already: use corefile to change it" (trim .)) }}
{{- end }}

{{- if and .kernelCache (ne .mode "daemonset") }}
{{- fail "kernelCache needs mode daemonset: leave it out, since transparent and takeover always answer in the kernel. In an upgrade that reuses values, add --set-json 'kernelCache=[]'" }}
{{- end }}

{{- if and .observeOnly (ne .mode "transparent") }}
{{- fail "observeOnly needs mode transparent: in the other modes, pods' queries depend on our server" }}
{{- end }}
{{- if or .pods.namespaces .pods.exceptNamespaces }}
{{- if not (include "sidecar-dns.attaches" $) }}
{{- fail "pods chooses which pods get the kernel cache, so it needs mode transparent or takeover, or daemonset with kernelCache" }}
{{- end }}
{{- if not .podNames }}
{{- fail "pods needs podNames, since the server learns each pod's namespace from the files that podNames mounts" }}
{{- end }}
{{- end }}

{{- if eq .mode "stub" }}

{{- range $name, $isSet := merge (dict "localIP" .localIP "updateStrategy" .updateStrategy) $generated }}
{{- if $isSet }}
{{- fail (printf "%s needs mode transparent, takeover or daemonset" $name) }}
{{- end }}
{{- end }}

{{- else }}

{{- range $name, $isSet := dict "networkPolicy" .networkPolicy.enabled "service.clusterIP" .service.clusterIP }}
{{- if and $isSet (not $hasStub) }}
{{- fail (printf "%s needs mode stub, or stub.enabled: the other modes run in the node's network" $name) }}
{{- end }}
{{- end }}
{{- if and .stub.enabled (not .service.clusterIP) (not (lookup "v1" "Namespace" "" "default")) }}
{{- fail "stub.enabled needs service.clusterIP when Helm cannot ask the cluster for a free address, as under Argo CD: give the address that the stub has, or a free one just after the DNS Service's" }}
{{- end }}
{{- if regexMatch "(?m)^\\s*cache(\\s|$)" .extraDirectives }}
{{- fail "extraDirectives has `cache`, which a block may have only once: use the values under cache" }}
{{- end }}

{{- /* Two releases would both attach to a node's pods, and two programs cannot share a port. Nodes are taken to differ if a selector or an affinity may keep them apart. */}}
{{- range $other := (lookup "apps/v1" "DaemonSet" "" "").items }}
{{- $pod := $other.spec.template.spec }}
{{- $isSelf := and (eq $other.metadata.name (include "sidecar-dns.name" $)) (eq $other.metadata.namespace $.Release.Namespace) }}
{{- $hasOtherLabel := false }}
{{- range $key, $value := $pod.nodeSelector }}
{{- $hasOtherLabel = or $hasOtherLabel (ne $value (dig $key $value ($.Values.nodeSelector | default dict))) }}
{{- end }}
{{- $hasOwnAffinity := and $pod.affinity (ne (toJson $pod.affinity) (include "sidecar-dns.nodeAffinity" dict)) }}
{{- $isApart := or $hasOtherLabel $hasOwnAffinity $.Values.affinity }}
{{- if and $pod.hostNetwork (eq (first $pod.containers).name "sidecar-dns") (not $isSelf) (not $isApart) }}
{{- fail (printf "the DaemonSet %s/%s already runs sidecar-dns on these nodes: upgrade that one, or keep the two apart by nodeSelector" $other.metadata.namespace $other.metadata.name) }}
{{- end }}
{{- range $container := $pod.containers }}
{{- $ports := list }}
{{- range .ports }}
{{- if eq .protocol "TCP" }}
{{- $ports = append $ports (int ($pod.hostNetwork | empty | ternary .hostPort .containerPort)) }}
{{- end }}
{{- end }}
{{- /* A pod in the node's network need not declare its ports. We leave an address of its own free, such as kubespray's node cache has. */}}
{{- range $probe := $pod.hostNetwork | empty | ternary list (list "livenessProbe" "readinessProbe" "startupProbe") }}
{{- range $kind := list "httpGet" "tcpSocket" }}
{{- if has (dig $probe $kind "host" "" $container) (list "" "127.0.0.1" "localhost") }}
{{- $ports = append $ports (dig $probe $kind "port" 0 $container | int) }}
{{- end }}
{{- end }}
{{- end }}
{{- if and (has (int $.Values.httpPort) $ports) (ne .name "sidecar-dns") (not $hasOtherLabel) }}
{{- fail (printf "the DaemonSet %s/%s uses the nodes' port %d, and could not start after sidecar-dns: set httpPort to a free port" $other.metadata.namespace $other.metadata.name (int $.Values.httpPort)) }}
{{- end }}
{{- end }}
{{- end }}

{{- $found := include "sidecar-dns.dnsServiceIPs" $ | fromJsonArray }}
{{- /* The other node modes can forward to clusterDNS alone. */}}
{{- if and (not $found) (or (eq .mode "transparent") (not .clusterDNS)) (lookup "v1" "Namespace" "" "default") }}
{{- $choices := list }}
{{- range $service := (lookup "v1" "Service" "" "").items }}
{{- $address := dig "spec" "clusterIP" "None" $service }}
{{- $isOurs := eq (dig "metadata" "labels" "app.kubernetes.io/name" "" $service) "sidecar-dns" }}
{{- range $service.spec.ports }}
{{- if and (eq (int .port) 53) (eq .protocol "UDP") (ne $address "None") (not $isOurs) }}
{{- $choices = append $choices (printf "dnsService=%s/%s (%s)" $service.metadata.namespace $service.metadata.name $address) }}
{{- end }}
{{- end }}
{{- end }}
{{- if $choices }}
{{- fail (printf "there is no Service %s: set %s, whichever pods have as their name server" .dnsService (join " or " $choices)) }}
{{- end }}
{{- fail (printf "there is no Service %s, and no other on UDP port 53 for dnsService to name: where each node runs the cluster's DNS itself, as in EKS Auto Mode, this cache would not help" .dnsService) }}
{{- end }}
{{- if and $found .clusterDNS (not (has .clusterDNS $found)) }}
{{- fail (printf "clusterDNS is %s, but %s has %s: leave it out, or set dnsService" .clusterDNS .dnsService (join " and " $found)) }}
{{- end }}

{{- if eq .mode "transparent" }}
{{- if .localIP }}
{{- fail "localIP needs mode takeover or daemonset" }}
{{- end }}
{{- if and $.Release.IsInstall (not .skipResolverCheck) }}
{{- with include "sidecar-dns.otherResolver" $ }}
{{- fail (printf "mode transparent would not help here: %s. To install it regardless, set skipResolverCheck=true" .) }}
{{- end }}
{{- end }}
{{- else }}
{{- $clusterDNS := include "sidecar-dns.clusterDNS" $ | required "clusterDNS is required when Helm cannot ask the cluster for it" }}
{{- $localIP := include "sidecar-dns.localIP" $ }}
{{- if eq $localIP $clusterDNS }}
{{- fail "localIP must differ from clusterDNS, which is the address of the kube-dns Service" }}
{{- end }}
{{- if regexMatch "^(127\\.|0\\.0\\.0\\.0$|::1?$|(?i)fe80:)" $localIP }}
{{- fail "localIP must be an address that pods can reach, such as 169.254.20.11 or one in fd00::/8" }}
{{- end }}
{{- if and (eq .mode "takeover") (ne (contains ":" $localIP) (contains ":" $clusterDNS)) }}
{{- fail "localIP must be of the same IP family as clusterDNS, to fall back to it" }}
{{- end }}
{{- end }}

{{- end }}
{{- end }}
