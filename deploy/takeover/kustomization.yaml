# deploy/transparent, and an address on every node that falls back to CoreDNS:
#
#   kubectl apply -k deploy/takeover
#
# It has the same objects as deploy/daemonset, so either replaces the other. See docs/node-caches.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../daemonset

patches:
  - path: intercept.yaml

configMapGenerator:
  - name: sidecar-dns
    namespace: kube-system
    behavior: replace
    files:
      - Corefile

transformers:
  - http-port
