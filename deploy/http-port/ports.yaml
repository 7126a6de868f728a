apiVersion: builtin
kind: ReplacementTransformer
metadata:
  name: http-port
replacements:
  - source: { kind: ConfigMap, name: sidecar-dns-settings, fieldPath: data.HTTP_PORT }
    targets:
      - select: { kind: DaemonSet, name: sidecar-dns }
        fieldPaths:
          - spec.template.metadata.annotations.[prometheus.io/port]
          - spec.template.spec.containers.[name=sidecar-dns].env.[name=HTTP_PORT].value
          - spec.template.spec.containers.[name=sidecar-dns].livenessProbe.httpGet.port
      - select: { kind: Deployment, name: sidecar-dns }
        fieldPaths:
          - spec.template.metadata.annotations.[prometheus.io/port]
          - spec.template.spec.containers.[name=sidecar-dns].env.[name=HTTP_PORT].value
          - spec.template.spec.containers.[name=sidecar-dns].ports.[name=metrics].containerPort
      - select: { kind: Service, name: sidecar-dns }
        fieldPaths:
          - spec.ports.[name=metrics].port
      - select: { kind: Deployment, name: coredns }
        fieldPaths:
          - spec.template.spec.containers.[name=sidecar-dns].env.[name=HTTP_PORT].value
          - spec.template.spec.containers.[name=sidecar-dns].ports.[name=sidecar-metrics].containerPort
