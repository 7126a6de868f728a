apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - rbac.yaml
  - other-namespace.yaml

configurations:
  - label-fields.yaml
