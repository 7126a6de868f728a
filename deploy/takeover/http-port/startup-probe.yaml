apiVersion: builtin
kind: ReplacementTransformer
metadata:
  name: startup-probe
replacements:
  - source: { kind: ConfigMap, name: sidecar-dns-settings, fieldPath: data.HTTP_PORT }
    targets:
      - select: { kind: DaemonSet, name: sidecar-dns }
        fieldPaths:
          - spec.template.spec.containers.[name=sidecar-dns].startupProbe.httpGet.port
