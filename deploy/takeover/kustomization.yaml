# The DaemonSet, answering pods' queries to the kube-dns address too. CoreDNS gets them whenever it cannot.
#
#   kubectl apply -k deploy/takeover
#
# It has the same objects as deploy/daemonset, so either replaces the other. See docs/takeover.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../daemonset

patches:
  - path: intercept.yaml
  # NET_RAW makes the transparent sockets, and is then given up.
  - target:
      kind: DaemonSet
    patch: |
      - { op: add, path: /spec/template/spec/containers/0/securityContext/capabilities/add/-, value: NET_RAW }

configMapGenerator:
  - name: sidecar-dns
    namespace: kube-system
    behavior: replace
    files:
      - Corefile
