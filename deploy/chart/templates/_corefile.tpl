{{- define "sidecar-dns.corefile" -}}
{{ .Values.corefile | default (include (print "sidecar-dns.corefile." .Values.mode) .) | trim }}
{{- with .Values.extraCorefile }}

{{ trim . }}
{{- end }}
{{ end }}

{{- define "sidecar-dns.corefile.extraDirectives" -}}
{{ with .Values.extraDirectives }}{{ trim . | nindent 4 }}{{ end }}
{{- end }}

{{- define "sidecar-dns.corefile.sources" }}
    endpoints {
        cluster {$CLUSTER_NAME}
        state /tmp/endpoints.json
    }
    {{- if .Values.hostsFile }}
    hosts /node/etc/hosts {
        ttl 30
        loopback {$NODE_IP}
    }
    {{- end }}
{{- end }}

{{- define "sidecar-dns.corefile.stub" }}
internal.{$CLUSTER_NAME}:1053 {
    {{- include "sidecar-dns.corefile.sources" . }}
    errors
    prometheus :9254
    ready :9254
    health :9254 {
        lameduck 5s
    }
    {{- include "sidecar-dns.corefile.extraDirectives" . }}
}
{{- end }}

{{- define "sidecar-dns.corefile.daemonset" }}
(common) {
    bind {$LOCAL_IP}
    multisocket
    errors
    prometheus :9254
    {{- include "sidecar-dns.corefile.extraDirectives" . }}
}

internal.{$CLUSTER_NAME}:53 {
    import common
    {{- include "sidecar-dns.corefile.sources" . }}
    health :9254 {
        lameduck 6s
    }
    ready :9254
    reload
}

(cluster) {
    import common
    cache {
        success 9984 30
        denial 9984 5
        serve_stale 1h verify
    }
    loop
    forward . {$CLUSTER_DNS} {
        force_tcp
    }
}

{$CLUSTER_DOMAIN}:53 {
    import cluster
    {{- if .Values.searchShortcut }}
    search_shortcut
    {{- end }}
}

in-addr.arpa:53 ip6.arpa:53 {
    import cluster
}

.:53 {
    import common
    {{- if .Values.dns64.enabled }}
    dns64 {{ .Values.dns64.prefix }}
    {{- end }}
    cache 30 {
        serve_stale 1h verify
    }
    loop
    forward . /etc/resolv.conf {
        failover SERVFAIL
    }
}
{{- end }}

{{- define "sidecar-dns.corefile.takeover" }}
(common) {
    bind {$LOCAL_IP} {$CLUSTER_DNS}
    errors
    prometheus :9254
    cache 30 {
        denial 9984 5
        serve_stale 1h verify
    }
    {{- include "sidecar-dns.corefile.extraDirectives" . }}
}

{$CLUSTER_DOMAIN}:53 {
    import common
    {{- if .Values.searchShortcut }}
    search_shortcut
    {{- end }}
    forward . {$CLUSTER_DNS} {
        force_tcp
    }
}

.:53 {
    import common
    {{- if .Values.dns64.enabled }}
    dns64 {{ .Values.dns64.prefix }}
    {{- end }}
    endpoints internal.{$CLUSTER_NAME} {
        cluster {$CLUSTER_NAME}
        state /tmp/endpoints.json
        fallthrough
    }
    {{- if .Values.hostsFile }}
    hosts /node/etc/hosts internal.{$CLUSTER_NAME} {
        ttl 30
        loopback {$NODE_IP}
        fallthrough
    }
    {{- end }}
    loop
    forward . {$CLUSTER_DNS}
    health :9254 {
        lameduck 6s
    }
    ready :9254
    reload
}
{{- end }}
