# A caching server on every node, on a link-local address:
#
#   kubectl apply -k deploy/daemonset
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

nameSuffix: -node

components:
  - ../hosts-file
  - ../settings
  - ../rbac/kube-dns

resources:
  - ../rbac
  - daemonset.yaml

patches:
  # Only if KERNEL_CACHE is set, and not empty.
  - path: kernel-cache.yaml
    target:
      kind: DaemonSet
      annotationSelector: sidecar-dns/kernel-cache,sidecar-dns/kernel-cache!=
  - target:
      kind: DaemonSet
      annotationSelector: sidecar-dns/kernel-cache
    patch: |
      - { op: remove, path: /metadata/annotations/sidecar-dns~1kernel-cache }

configMapGenerator:
  - name: sidecar-dns
    namespace: kube-system
    files:
      - Corefile

transformers:
  - ../http-port
