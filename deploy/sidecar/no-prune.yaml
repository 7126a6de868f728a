# If Argo CD or Flux has ever synced the sidecar, it counts CoreDNS's Deployment as ours, and a prune would delete it.
# Its pods could not start without our ConfigMaps either.
apiVersion: v1
kind: Any
metadata:
  name: any
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false,ServerSideApply=true
    kustomize.toolkit.fluxcd.io/prune: disabled
    kustomize.toolkit.fluxcd.io/ssa: Merge
