# For the node modes, which follow the kube-dns Service and CoreDNS's Corefile, and hear of other Services' changes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - service-watch.yaml

patches:
  - target:
      kind: Role
      namespace: kube-system
    patch: |
      - op: add
        path: /rules/-
        value: { apiGroups: [""], resources: [services], resourceNames: [kube-dns], verbs: [list, watch] }
      - op: add
        path: /rules/-
        value: { apiGroups: [""], resources: [configmaps], resourceNames: [coredns], verbs: [list, watch] }
