apiVersion: builtin
kind: PatchTransformer
metadata:
  name: kube-system
target:
  kind: Role|RoleBinding
  name: .*sidecar-dns-(stub|node).*
patch: |
  - { op: replace, path: /metadata/namespace, value: kube-system }
---
apiVersion: builtin
kind: PatchTransformer
metadata:
  name: default
target:
  kind: Role|RoleBinding
  name: .*sidecar-dns-apiserver-.*
patch: |
  - { op: replace, path: /metadata/namespace, value: default }
