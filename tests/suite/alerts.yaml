# For `promtool test rules`. In each case, instance "well" must stay quiet.
rule_files:
  - ../../deploy/alerts/rules.yaml

tests:
  - name: a source that stays out of sync, but not one that recovers
    interval: 1m
    input_series:
      - series: sidecar_dns_source_synced{instance="ill", kind="endpoints", source="default"}
        values: 1 1 0x10
      - series: sidecar_dns_source_synced{instance="well", kind="endpoints", source="default"}
        values: 1 1 0 0 0 1 0 0 0 1
    alert_rule_test:
      - { alertname: SidecarDNSSourceStale, eval_time: 6m, exp_alerts: [] }
      - alertname: SidecarDNSSourceStale
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, kind: endpoints, source: default }
            exp_annotations:
              summary: ill cannot follow its endpoints source default
              description: It serves the last records that it had, if any. `sidecar-dns status` gives the cause.

  - name: a Corefile that stays rejected, but not one that is mended
    interval: 1m
    input_series:
      - series: sidecar_dns_reload_rejected{instance="ill"}
        values: 0 1x10
      - series: sidecar_dns_reload_rejected{instance="well"}
        values: 0 1 1 1 0x7
    alert_rule_test:
      - { alertname: SidecarDNSReloadRejected, eval_time: 3m, exp_alerts: [] }
      - alertname: SidecarDNSReloadRejected
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill }
            exp_annotations:
              summary: ill rejected its Corefile
              description: It serves an older one, and may not start again. `sidecar-dns status` gives the cause.

  - name: one upstream dies, and later the other
    interval: 1m
    input_series:
      - series: sidecar_dns_upstream_healthy{instance="ill", to="192.0.2.1:53"}
        values: 1 0x20
      - series: sidecar_dns_upstream_healthy{instance="ill", to="192.0.2.2:53"}
        values: 1x9 0x10
      - series: sidecar_dns_upstream_healthy{instance="well", to="192.0.2.1:53"}
        values: 1x10 0 1x10
    alert_rule_test:
      - alertname: SidecarDNSUpstreamDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, to: "192.0.2.1:53" }
            exp_annotations:
              summary: ill gets no reply from 192.0.2.1:53
              description: Zones that have no other upstream fail once their cached answers expire.
      - { alertname: SidecarDNSAllUpstreamsDown, eval_time: 7m, exp_alerts: [] }
      - { alertname: SidecarDNSUpstreamDown, eval_time: 11m, exp_alerts: [] }
      - alertname: SidecarDNSAllUpstreamsDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: critical, instance: ill }
            exp_annotations:
              summary: ill gets no reply from any upstream
              description: Only local and cached names resolve.

  - name: a loop that comes and goes
    interval: 1m
    input_series:
      - series: sidecar_dns_upstream_looping{instance="ill", to="192.0.2.1:53"}
        values: 0 1 1 1 0
      - series: sidecar_dns_upstream_looping{instance="well", to="192.0.2.1:53"}
        values: 0x4
    alert_rule_test:
      - alertname: SidecarDNSForwardingLoop
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, instance: ill, to: "192.0.2.1:53" }
            exp_annotations:
              summary: 192.0.2.1:53 sends the queries of ill back to it
              description: Queries for that upstream fail. Check the node's resolv.conf and CoreDNS's stub blocks.
      - { alertname: SidecarDNSForwardingLoop, eval_time: 4m, exp_alerts: [] }

  - name: a tenth of queries fail, but not a hundredth, a few on an idle node, or those of CoreDNS
    interval: 1m
    input_series:
      - series: coredns_build_info{instance="ill", version="sidecar-dns-0.1.0"}
        values: 1x30
      - series: coredns_build_info{instance="well", version="sidecar-dns-0.1.0"}
        values: 1x30
      - series: coredns_build_info{instance="idle", version="sidecar-dns-0.1.0"}
        values: 1x30
      - series: coredns_build_info{instance="coredns", version="1.8.4"}
        values: 1x30
      - series: coredns_dns_responses_total{instance="ill", rcode="SERVFAIL"}
        values: 0+60x30
      - series: coredns_dns_responses_total{instance="ill", rcode="NOERROR"}
        values: 0+540x30
      - series: coredns_dns_responses_total{instance="well", rcode="SERVFAIL"}
        values: 0+60x30
      - series: coredns_dns_responses_total{instance="well", rcode="NXDOMAIN"}
        values: 0+5940x30
      - series: coredns_dns_responses_total{instance="idle", rcode="SERVFAIL"}
        values: 0+1x30
      - series: coredns_dns_responses_total{instance="coredns", rcode="SERVFAIL"}
        values: 0+600x30
    alert_rule_test:
      - { alertname: SidecarDNSFailures, eval_time: 5m, exp_alerts: [] }
      - alertname: SidecarDNSFailures
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, instance: ill }
            exp_annotations:
              summary: ill answers over 5% of its queries with SERVFAIL
              description: Run `sidecar-dns top` for the names, and `sidecar-dns status` for the upstream.

  - name: an upstream that gives only errors, but not for a moment
    interval: 1m
    input_series:
      - series: sidecar_dns_upstream_failing{instance="ill", to="192.0.2.1:53"}
        values: 0 1x10
      - series: sidecar_dns_upstream_failing{instance="well", to="192.0.2.1:53"}
        values: 0 1 1 0 0 1 1 1
    alert_rule_test:
      - { alertname: SidecarDNSUpstreamFailing, eval_time: 5m, exp_alerts: [] }
      - alertname: SidecarDNSUpstreamFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, to: "192.0.2.1:53" }
            exp_annotations:
              summary: ill gets only errors from 192.0.2.1:53
              description: Run `sidecar-dns status` for its response codes.

  - name: an upstream that takes 900 ms, but not one that seldom does
    interval: 1m
    input_series:
      - series: coredns_build_info{instance="ill", version="sidecar-dns-0.1.0"}
        values: 1x30
      - series: coredns_build_info{instance="well", version="sidecar-dns-0.1.0"}
        values: 1x30
      - series: coredns_build_info{instance="coredns", version="1.8.4"}
        values: 1x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="ill", to="192.0.2.1:53", le="0.256"}
        values: 0+0x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="ill", to="192.0.2.1:53", le="0.512"}
        values: 0+0x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="ill", to="192.0.2.1:53", le="1.024"}
        values: 0+100x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="ill", to="192.0.2.1:53", le="+Inf"}
        values: 0+100x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="well", to="192.0.2.1:53", le="0.256"}
        values: 0+95x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="well", to="192.0.2.1:53", le="0.512"}
        values: 0+95x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="well", to="192.0.2.1:53", le="1.024"}
        values: 0+100x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="well", to="192.0.2.1:53", le="+Inf"}
        values: 0+100x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="coredns", to="192.0.2.1:53", le="0.256"}
        values: 0+0x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="coredns", to="192.0.2.1:53", le="0.512"}
        values: 0+0x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="coredns", to="192.0.2.1:53", le="1.024"}
        values: 0+100x30
      - series: coredns_proxy_request_duration_seconds_bucket{instance="coredns", to="192.0.2.1:53", le="+Inf"}
        values: 0+100x30
    alert_rule_test:
      - { alertname: SidecarDNSUpstreamSlow, eval_time: 10m, exp_alerts: [] }
      - alertname: SidecarDNSUpstreamSlow
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, to: "192.0.2.1:53" }
            exp_annotations:
              summary: 192.0.2.1:53 takes over half a second for a tenth of its replies to ill
              description: Run `sidecar-dns tail --slower-than 500ms` for the names.

  - name: steady refusals, but not a stray one
    interval: 1m
    input_series:
      - series: coredns_build_info{instance="ill", version="sidecar-dns-0.1.0"}
        values: 1x30
      - series: coredns_build_info{instance="well", version="sidecar-dns-0.1.0"}
        values: 1x30
      - series: coredns_build_info{instance="coredns", version="1.8.4"}
        values: 1x30
      - series: coredns_dns_responses_total{instance="ill", rcode="REFUSED"}
        values: 0+60x30
      - series: coredns_dns_responses_total{instance="well", rcode="REFUSED"}
        values: 0+1x30
      - series: coredns_dns_responses_total{instance="coredns", rcode="REFUSED"}
        values: 0+60x30
    alert_rule_test:
      - { alertname: SidecarDNSClientsRefused, eval_time: 10m, exp_alerts: [] }
      - alertname: SidecarDNSClientsRefused
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill }
            exp_annotations:
              summary: ill refuses queries
              description: Run `sidecar-dns tail --rcode REFUSED` for the clients, and for the directive or upstream that refuses.

  - name: an address that stays away, and one that is back between two scrapes
    interval: 1m
    input_series:
      - series: sidecar_dns_address_missing{instance="ill", address="169.254.20.11"}
        values: 0 0 1x30
      - series: sidecar_dns_address_losses_total{instance="ill", address="169.254.20.11"}
        values: 0 0 1x30
      - series: sidecar_dns_address_missing{instance="mended", address="169.254.20.11"}
        values: 0x30
      - series: sidecar_dns_address_losses_total{instance="mended", address="169.254.20.11"}
        values: 0 0 1x30
      - series: sidecar_dns_address_missing{instance="well", address="169.254.20.11"}
        values: 0x30
      - series: sidecar_dns_address_losses_total{instance="well", address="169.254.20.11"}
        values: 3x30
    alert_rule_test:
      - { alertname: SidecarDNSAddressLost, eval_time: 1m, exp_alerts: [] }
      - alertname: SidecarDNSAddressLost
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, address: 169.254.20.11 }
            exp_annotations:
              summary: 169.254.20.11 was taken off its interface on ill
              description: Its queries cannot reach the server while it is gone. The log of watch-node says whether it is back.
          - exp_labels: { severity: warning, instance: mended, address: 169.254.20.11 }
            exp_annotations:
              summary: 169.254.20.11 was taken off its interface on mended
              description: Its queries cannot reach the server while it is gone. The log of watch-node says whether it is back.
      - alertname: SidecarDNSAddressLost
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, address: 169.254.20.11 }
            exp_annotations:
              summary: 169.254.20.11 was taken off its interface on ill
              description: Its queries cannot reach the server while it is gone. The log of watch-node says whether it is back.

  - name: a server dies, one never starts, one falls back, and a node is removed
    interval: 1m
    input_series:
      - series: up{job="pods", instance="ill"}
        values: 1 1 0x30
      - series: sidecar_dns_intercepting{job="pods", instance="ill"}
        values: 0 0 stale
      - series: up{job="kube-system/sidecar-dns", instance="new"}
        values: 0x30
      - series: up{job="pods", instance="takeover"}
        values: 1 1 0x30
      - series: sidecar_dns_intercepting{job="pods", instance="takeover"}
        values: 1 1 stale
      - series: up{job="pods", instance="well"}
        values: 1 1 0 1x30
      - series: sidecar_dns_intercepting{job="pods", instance="well"}
        values: 1 1 stale 1x30
      - series: up{job="pods", instance="removed"}
        values: 1 1 stale
      - series: sidecar_dns_intercepting{job="pods", instance="removed"}
        values: 1 1 stale
      - series: up{job="pods", instance="other-program"}
        values: 0x30
    alert_rule_test:
      - { alertname: SidecarDNSFallenBack, eval_time: 3m, exp_alerts: [] }
      - alertname: SidecarDNSFallenBack
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: pods, instance: takeover }
            exp_annotations:
              summary: takeover no longer takes the queries of its node
              description: They go to CoreDNS, without the cache or the local names. The log of the pod gives the cause.
      - { alertname: SidecarDNSInstanceMissing, eval_time: 4m, exp_alerts: [] }
      - alertname: SidecarDNSInstanceMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, job: pods, instance: ill }
            exp_annotations:
              summary: ill cannot be scraped
              description: The server is down, or has not begun to listen. Its log gives the cause.
          - exp_labels: { severity: critical, job: kube-system/sidecar-dns, instance: new }
            exp_annotations:
              summary: new cannot be scraped
              description: The server is down, or has not begun to listen. Its log gives the cause.
      - { alertname: SidecarDNSAbsent, eval_time: 20m, exp_alerts: [] }

  - name: the last server goes
    interval: 1m
    input_series:
      - series: sidecar_dns_intercepting{instance="ill"}
        values: 0 0 stale
    alert_rule_test:
      - { alertname: SidecarDNSAbsent, eval_time: 11m, exp_alerts: [] }
      - alertname: SidecarDNSAbsent
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Prometheus scrapes no sidecar-dns at all
              description: Every server is down, or none is a target. The other alerts are blind meanwhile.

  - name: a node that stays without a pod, but not a rollout
    interval: 1m
    input_series:
      - series: kube_daemonset_status_number_unavailable{namespace="ill", daemonset="sidecar-dns-node"}
        values: 1x40
      - series: kube_daemonset_status_number_unavailable{namespace="well", daemonset="sidecar-dns-node"}
        values: 1x10 0x30
    alert_rule_test:
      - alertname: SidecarDNSNodeWithoutPod
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, namespace: ill, daemonset: sidecar-dns-node }
            exp_annotations:
              summary: ill/sidecar-dns-node has no ready pod on some nodes
              description: Those nodes have no cache.
