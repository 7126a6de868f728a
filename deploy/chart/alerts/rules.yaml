groups:
  - name: sidecar-dns
    rules:
      - alert: SidecarDNSSourceStale
        expr: sidecar_dns_source_synced == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot follow its {{ $labels.kind }} source {{ $labels.source }}"
          description: It serves the last records that it had, if any. `sidecar-dns status` gives the cause.

      - alert: SidecarDNSUpstreamDown
        expr: sidecar_dns_upstream_healthy == 0 and on (job, instance) max by (job, instance) (sidecar_dns_upstream_healthy) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} gets no reply from {{ $labels.to }}"
          description: Zones that have no other upstream fail once their cached answers expire.

      - alert: SidecarDNSAllUpstreamsDown
        expr: max by (job, instance) (sidecar_dns_upstream_healthy) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} gets no reply from any upstream"
          description: Only local and cached names resolve.

      - alert: SidecarDNSForwardingLoop
        expr: sidecar_dns_upstream_looping == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.to }} sends the queries of {{ $labels.instance }} back to it"
          description: Queries for that upstream fail. Check the node's resolv.conf and CoreDNS's stub blocks.

      # CoreDNS has the same coredns_* metrics, so coredns_build_info picks out our instances.
      - alert: SidecarDNSFailures
        expr: |
          sum by (job, instance) (rate(coredns_dns_responses_total{rcode="SERVFAIL"}[5m])) > 0.1
          > 0.05 * sum by (job, instance) (rate(coredns_dns_responses_total[5m]))
          and on (job, instance) coredns_build_info{version=~"sidecar-dns.*"}
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} answers over 5% of its queries with SERVFAIL"
          description: Run `sidecar-dns top` for the names, and `sidecar-dns status` for the upstream.

      - alert: SidecarDNSUpstreamFailing
        expr: sidecar_dns_upstream_failing == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} gets only errors from {{ $labels.to }}"
          description: Run `sidecar-dns status` for its response codes.

      - alert: SidecarDNSUpstreamSlow
        expr: |
          histogram_quantile(0.9, sum by (job, instance, to, le) (rate(coredns_proxy_request_duration_seconds_bucket[5m]))) > 0.512
          and on (job, instance) coredns_build_info{version=~"sidecar-dns.*"}
          or max by (job, instance, to) (sidecar_dns_upstream_slow_to_probes) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.to }} takes over half a second for a tenth of its replies to {{ $labels.instance }}"
          description: Run `sidecar-dns tail --slower-than 500ms` for the names.

      - alert: SidecarDNSClientsRefused
        expr: |
          sum by (job, instance) (rate(coredns_dns_responses_total{rcode="REFUSED"}[5m])) > 0.1
          and on (job, instance) coredns_build_info{version=~"sidecar-dns.*"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refuses queries"
          description: Run `sidecar-dns tail --rcode REFUSED` for the clients, and for the directive or upstream that refuses.

      - alert: SidecarDNSClientFloods
        expr: sidecar_dns_busiest_client_misses > 200
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ or $labels.client_pod $labels.client }} asks {{ $labels.instance }} for over 200 uncached names a second"
          description: Run `sidecar-dns top` for the names.

      - alert: SidecarDNSServiceWatchDown
        expr: sidecar_dns_service_watch_synced == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} does not hear of Services that change"
          description: It keeps their names for only 5 s. `sidecar-dns status` gives the cause.

      - alert: SidecarDNSCacheOff
        expr: sidecar_dns_kernel_cache_working == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The cache of {{ $labels.instance }} does not serve some or all of its node's pods"
          description: Their queries go their way without it. `sidecar-dns status` gives the cause.

      # Only kube-state-metrics knows of a node that has no pod to scrape.
      - alert: SidecarDNSNodeWithoutPod
        expr: kube_daemonset_status_number_unavailable{daemonset=~".*sidecar-dns.*"} > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.daemonset }} has no ready pod on some nodes"
          description: Those nodes have no cache.

      - alert: SidecarDNSAddressLost
        expr: sidecar_dns_address_missing == 1 or increase(sidecar_dns_address_losses_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.address }} was taken off its interface on {{ $labels.instance }}"
          description: Its queries cannot reach the server while it is gone. The log of watch-node says whether it is back.

      - alert: SidecarDNSReloadRejected
        expr: sidecar_dns_reload_rejected == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} rejected its Corefile"
          description: It serves an older one, and may not start again. `sidecar-dns status` gives the cause.

      # A target is ours by the name of its job, or by what it has served within a day.
      - alert: SidecarDNSInstanceMissing
        expr: |
          (up{job=~".*sidecar-dns.*"} == 0 or up == 0 and on (job, instance) last_over_time(sidecar_dns_intercepting[1d]))
          unless on (job, instance) last_over_time(sidecar_dns_intercepting[1d]) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: The server is down, or has not begun to listen. Its log gives the cause.

      - alert: SidecarDNSFallenBack
        expr: up == 0 and on (job, instance) last_over_time(sidecar_dns_intercepting[1d]) == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} no longer takes the queries of its node"
          description: They go to CoreDNS, without the cache or the local names. The log of the pod gives the cause.

      - alert: SidecarDNSAbsent
        expr: absent(sidecar_dns_intercepting)
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Prometheus scrapes no sidecar-dns at all
          description: Every server is down, or none is a target. The other alerts are blind meanwhile.
