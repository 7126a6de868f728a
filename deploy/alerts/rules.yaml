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
