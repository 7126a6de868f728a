# For the shapes that watch the kube-dns Service.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - target:
      kind: Role
      namespace: kube-system
    patch: |
      - op: add
        path: /rules/-
        value: { apiGroups: [""], resources: [services], resourceNames: [kube-dns], verbs: [list, watch] }
