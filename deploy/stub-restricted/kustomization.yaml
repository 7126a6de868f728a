# The stub from EndpointSlices alone. It mounts nothing of the node, and passes Pod Security "restricted":
#
#   kubectl apply -k deploy/stub-restricted
#
# It has the same objects as deploy/stub, so either replaces the other.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../stub

patches:
  - path: no-hosts-file.yaml

configMapGenerator:
  - name: sidecar-dns
    namespace: kube-system
    behavior: replace
    files:
      - Corefile
