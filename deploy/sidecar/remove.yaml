# Gives CoreDNS its own Corefile back. The API server drops what else this field manager had added.
#
#   deploy/sidecar/manage remove
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coredns
  namespace: COREDNS_NAMESPACE
  # container.yaml and no-prune.yaml explain these.
  annotations:
    kubectl.kubernetes.io/last-applied-configuration: "{}"
    argocd.argoproj.io/sync-options: Prune=false,Delete=false,ServerSideApply=true
    kustomize.toolkit.fluxcd.io/prune: disabled
    kustomize.toolkit.fluxcd.io/ssa: Merge
spec:
  template:
    spec:
      containers:
        - name: coredns
          args: [-conf, /etc/coredns/Corefile]
