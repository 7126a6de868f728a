# An overlay's `namespace` moves the Roles out of default and kube-system, where they are needed, and
# kustomize lets no object opt out. Only then do these grant the same right, in every namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sidecar-dns-slices
  labels:
    # label-fields.yaml keeps these true.
    sidecar-dns/account: sidecar-dns
    sidecar-dns/namespace: kube-system
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sidecar-dns-other-namespace
aggregationRule:
  clusterRoleSelectors:
    - matchLabels:
        sidecar-dns/account: sidecar-dns
      matchExpressions:
        - { key: sidecar-dns/namespace, operator: NotIn, values: [kube-system] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sidecar-dns-other-namespace
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sidecar-dns-other-namespace
subjects:
  - kind: ServiceAccount
    name: sidecar-dns
    namespace: kube-system
