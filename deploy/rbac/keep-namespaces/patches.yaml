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
---
# The account stays with the pods.
apiVersion: builtin
kind: ReplacementTransformer
metadata:
  name: account
replacements:
  - source: { kind: ServiceAccount, name: sidecar-dns, fieldPath: metadata.namespace }
    targets:
      - select: { kind: RoleBinding, name: sidecar-dns }
        fieldPaths: [subjects.0.namespace]
      - select: { kind: RoleBinding, name: sidecar-dns-apiserver }
        fieldPaths: [subjects.0.namespace]
  - source: { kind: ServiceAccount, name: sidecar-dns }
    targets:
      - select: { kind: RoleBinding, name: sidecar-dns }
        fieldPaths: [subjects.0.name]
      - select: { kind: RoleBinding, name: sidecar-dns-apiserver }
        fieldPaths: [subjects.0.name]
