{{- define "sidecar-dns.corefile" -}}
{{ .Values.corefile | default (include (print "sidecar-dns.corefile." .Values.mode) .) | trim }}
{{- with .Values.extraCorefile }}

{{ trim . }}
{{- end }}
{{ end }}

{{- define "sidecar-dns.corefile.extraDirectives" -}}
{{ with .Values.extraDirectives }}{{ trim . | nindent 4 }}{{ end }}
{{- end }}

{{/* Takes root, and optionally the directives' zone. */}}
{{- define "sidecar-dns.corefile.sources" }}
    endpoints {{ with .zone }}{{ . }} {{ end }}{
        cluster {$CLUSTER_NAME}
        state /tmp/endpoints.json
        fallthrough
    }
    {{- if .root.Values.hostsFile }}
    hosts /node/etc/hosts {{ with .zone }}{{ . }} {{ end }}{
        ttl 30
        loopback {$NODE_IP}
        fallthrough
    }
    {{- end }}
{{- end }}

{{- define "sidecar-dns.corefile.probes" }}
    health :{{ int .Values.httpPort }} {
        lameduck 6s
    }
    ready :{{ int .Values.httpPort }}
    reload
{{- end }}

{{- define "sidecar-dns.corefile.limits" }}
        success {{ int .Values.cache.size }} {{ int .Values.cache.ttl }}
        denial {{ int .Values.cache.denialSize }} {{ int .Values.cache.denialTTL }}
{{- end }}

{{- define "sidecar-dns.corefile.serviceWatch" }}
    {{- if .Values.serviceWatch }}
    service_watch
    {{- end }}
{{- end }}

{{- define "sidecar-dns.corefile.searchShortcut" }}
    {{- if include "sidecar-dns.readsCorefile" . }}
    search_shortcut {
        corefile {{ .Values.dnsConfigMap }}
    }
    {{- else if eq (toString .Values.searchShortcut) "true" }}
    search_shortcut
    {{- end }}
{{- end }}

{{- define "sidecar-dns.corefile.dns64" }}
    {{- if .Values.dns64.enabled }}
    dns64 {{ .Values.dns64.prefix }}
    {{- end }}
{{- end }}

{{- define "sidecar-dns.corefile.nodeResolvers" }}
    loop
    forward . /etc/resolv.conf {
        failover SERVFAIL
    }
{{- end }}

{{- define "sidecar-dns.corefile.stub" }}
internal.{$CLUSTER_NAME}:1053 {
    {{- include "sidecar-dns.corefile.sources" (dict "root" .) }}
    loop
    forward . /etc/resolv.conf
    errors
    prometheus :{{ int .Values.httpPort }}
    ready :{{ int .Values.httpPort }}
    health :{{ int .Values.httpPort }} {
        lameduck 5s
    }
    {{- include "sidecar-dns.corefile.extraDirectives" . }}
}

stub-check.internal.{$CLUSTER_NAME}:1053 {
    template IN TXT {
        answer "{{ "{{ .Name }}" }} 0 IN TXT sidecar-dns"
    }
}
{{- end }}

{{- define "sidecar-dns.corefile.transparent" }}
{{- $cluster := print "service://" .Values.dnsService }}
(common) {
    bind {{ $cluster }}
    errors
    prometheus :{{ int .Values.httpPort }}
    cache {
        {{- include "sidecar-dns.corefile.limits" . }}
    }
    {{- include "sidecar-dns.corefile.serviceWatch" . }}
    {{- include "sidecar-dns.corefile.extraDirectives" . }}
}

{$CLUSTER_DOMAIN}:53 in-addr.arpa:53 ip6.arpa:53 {
    import common
    {{- include "sidecar-dns.corefile.searchShortcut" . }}
    forward . {{ $cluster }}
}

.:53 {
    import common
    {{- include "sidecar-dns.corefile.dns64" . }}
    {{- if eq .Values.outsideNames "node" }}
    {{- include "sidecar-dns.corefile.nodeResolvers" . }}
    {{- else }}
    forward . {{ $cluster }}
    {{- end }}
    {{- include "sidecar-dns.corefile.probes" . }}
}
{{- if .Values.clusterName }}

internal.{$CLUSTER_NAME}:53 {
    import common
    {{- include "sidecar-dns.corefile.sources" (dict "root" .) }}
    forward . {{ $cluster }}
}
{{- end }}
{{- end }}

{{- define "sidecar-dns.corefile.takeover" }}
{{- $onNode := eq .Values.outsideNames "node" }}
(common) {
    bind {$LOCAL_IP} {$CLUSTER_DNS} service://{{ .Values.dnsService }}
    errors
    prometheus :{{ int .Values.httpPort }}
    cache {
        {{- include "sidecar-dns.corefile.limits" . }}
        serve_stale 1h verify
    }
    {{- include "sidecar-dns.corefile.serviceWatch" . }}
    {{- include "sidecar-dns.corefile.extraDirectives" . }}
}

{$CLUSTER_DOMAIN}:53 {{ if $onNode }}in-addr.arpa:53 ip6.arpa:53 {{ end }}{
    import common
    {{- include "sidecar-dns.corefile.searchShortcut" . }}
    forward . service://{{ .Values.dnsService }} {
        force_tcp
    }
}

.:53 {
    import common
    {{- include "sidecar-dns.corefile.dns64" . }}
    {{- if .Values.clusterName }}
    {{- include "sidecar-dns.corefile.sources" (dict "root" . "zone" "internal.{$CLUSTER_NAME}") }}
    {{- end }}
    {{- if $onNode }}
    {{- include "sidecar-dns.corefile.nodeResolvers" . }}
    {{- else }}
    loop
    forward . service://{{ .Values.dnsService }}
    {{- end }}
    {{- include "sidecar-dns.corefile.probes" . }}
}
{{- end }}

{{- define "sidecar-dns.corefile.daemonset" }}
(common) {
    bind {$LOCAL_IP}
    multisocket
    errors
    prometheus :{{ int .Values.httpPort }}
    {{- include "sidecar-dns.corefile.extraDirectives" . }}
}
{{- if .Values.clusterName }}

internal.{$CLUSTER_NAME}:53 {
    import common
    {{- include "sidecar-dns.corefile.sources" (dict "root" .) }}
    loop
    forward . /etc/resolv.conf
    {{- include "sidecar-dns.corefile.probes" . }}
}
{{- end }}

(cluster) {
    import common
    cache {
        {{- include "sidecar-dns.corefile.limits" . }}
        serve_stale 1h verify
    }
    {{- include "sidecar-dns.corefile.serviceWatch" . }}
    loop
    forward . service://{{ .Values.dnsService }} {
        force_tcp
    }
}

{$CLUSTER_DOMAIN}:53 {
    import cluster
    {{- include "sidecar-dns.corefile.searchShortcut" . }}
}

in-addr.arpa:53 ip6.arpa:53 {
    import cluster
}

.:53 {
    import common
    {{- include "sidecar-dns.corefile.dns64" . }}
    cache {
        success {{ int .Values.cache.size }} {{ int .Values.cache.ttl }}
        denial {{ int .Values.cache.denialSize }} {{ int .Values.cache.ttl }}
        serve_stale 1h verify
    }
    {{- include "sidecar-dns.corefile.nodeResolvers" . }}
    {{- if not .Values.clusterName }}
    {{- include "sidecar-dns.corefile.probes" . }}
    {{- end }}
}
{{- end }}
