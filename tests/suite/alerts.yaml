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
