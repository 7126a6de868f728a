# deploy/http-port, and the probe that only the takeover has.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../http-port
  - startup-probe.yaml
