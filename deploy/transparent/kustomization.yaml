# A cache inside each pod's network, which takes no query away from the cluster's DNS:
#
#   kubectl apply -k deploy/transparent
#
# It has the same objects as deploy/daemonset and deploy/takeover. See docs/node-caches.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

nameSuffix: -node

resources:
  - ../rbac
  - ../priority
  - daemonset.yaml

configMapGenerator:
  - name: sidecar-dns
    namespace: kube-system
    files:
      - Corefile
      - api-names.conf

components:
  - ../hosts-file
  - ../settings
  - ../rbac/kube-dns
  - cluster-name

patches:
  # Only if CLUSTER_NAME is empty.
  - path: no-api-names.yaml
    target:
      kind: DaemonSet
      annotationSelector: sidecar-dns/cluster-name=
  - target:
      kind: DaemonSet
    patch: |
      - { op: remove, path: /metadata/annotations }

transformers:
  - ../http-port
