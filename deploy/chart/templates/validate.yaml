{{- /* Mistakes that a schema could not explain, such as those that span several values. */}}
{{- with .Values }}

{{- $_ := required "clusterName is required: give it as `kops get clusters` prints it" .clusterName }}

{{- $generated := dict "dns64" .dns64.enabled "searchShortcut" .searchShortcut }}
{{- range $name, $isSet := merge (dict "extraDirectives" .extraDirectives) $generated }}
{{- if and $isSet $.Values.corefile }}
{{- fail (printf "%s changes the generated Corefile, which corefile replaces: write it there" $name) }}
{{- end }}
{{- end }}

{{- if eq .mode "stub" }}

{{- range $name, $isSet := merge (dict "localIP" .localIP "kernelCache" .kernelCache) $generated }}
{{- if $isSet }}
{{- fail (printf "%s needs mode daemonset or takeover" $name) }}
{{- end }}
{{- end }}

{{- else }}

{{- range $name, $isSet := dict "networkPolicy" .networkPolicy.enabled "service.clusterIP" .service.clusterIP }}
{{- if $isSet }}
{{- fail (printf "%s needs mode stub: the other modes run in the node's network" $name) }}
{{- end }}
{{- end }}
{{- $localIP := include "sidecar-dns.localIP" $ }}
{{- if eq $localIP .clusterDNS }}
{{- fail "localIP must differ from clusterDNS, which is the address of the kube-dns Service" }}
{{- end }}
{{- if regexMatch "^(127\\.|0\\.0\\.0\\.0$|::1?$|(?i)fe80:)" $localIP }}
{{- fail "localIP must be an address that pods can reach, such as 169.254.20.11 or one in fd00::/8" }}
{{- end }}
{{- if and (eq .mode "takeover") (ne (contains ":" $localIP) (contains ":" .clusterDNS)) }}
{{- fail "localIP must be of the same IP family as clusterDNS, to fall back to it" }}
{{- end }}

{{- end }}
{{- end }}
