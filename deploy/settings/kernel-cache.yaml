# Copies the setting to where deploy/daemonset can make a patch depend on it.
source:
  kind: ConfigMap
  name: sidecar-dns-settings
  fieldPath: data.KERNEL_CACHE
targets:
  - select:
      kind: DaemonSet
    fieldPaths:
      - metadata.annotations.sidecar-dns/kernel-cache
    options:
      create: true
