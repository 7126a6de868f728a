# Gives a mode's server a copy of the node's hosts file, at /node/etc/hosts. It must come before ../settings.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: copy.yaml
    target:
      kind: Deployment|DaemonSet
