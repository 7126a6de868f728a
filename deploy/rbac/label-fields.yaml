# Tells kustomize which labels in other-namespace.yaml hold the namespace and the account's name.
namespace:
  - kind: ClusterRole
    path: metadata/labels/sidecar-dns\/namespace
nameReference:
  - kind: ServiceAccount
    fieldSpecs:
      - kind: ClusterRole
        path: metadata/labels/sidecar-dns\/account
      - kind: ClusterRole
        path: aggregationRule/clusterRoleSelectors/matchLabels/sidecar-dns\/account
