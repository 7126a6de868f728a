# A Deployment and a Service, for CoreDNS to forward a stub domain to:
#
#   kubectl apply -k deploy/stub
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

nameSuffix: -stub

components:
  - ../hosts-file
  - ../settings

resources:
  - ../rbac
  - ../priority
  - deployment.yaml
  - service.yaml

configMapGenerator:
  - name: sidecar-dns
    namespace: kube-system
    files:
      - Corefile

transformers:
  - ../http-port
