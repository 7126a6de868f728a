# A caching server on every node, on a link-local address:
#
#   kubectl apply -k deploy/daemonset
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

nameSuffix: -node

components:
  - ../settings

resources:
  - ../rbac
  - daemonset.yaml

configMapGenerator:
  - name: sidecar-dns
    namespace: kube-system
    files:
      - Corefile
