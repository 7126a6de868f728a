# Copies the setting to where a patch can depend on it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

replacements:
  - source:
      kind: ConfigMap
      name: sidecar-dns-settings
      fieldPath: data.CLUSTER_NAME
    targets:
      - select:
          kind: DaemonSet
        fieldPaths:
          - metadata.annotations.sidecar-dns/cluster-name
        options:
          create: true
