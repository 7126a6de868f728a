# For the `transformers` of an overlay that sets `namespace`. That moves our Roles out of default and kube-system,
# where they are needed, and these move them back.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - patches.yaml
