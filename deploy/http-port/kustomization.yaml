# Copies the setting HTTP_PORT to where a variable cannot stand. An overlay that sets it lists this in `transformers`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ports.yaml
