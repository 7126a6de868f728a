# A container in CoreDNS's pod:
#
#   kubectl apply -k deploy/sidecar --server-side --force-conflicts --field-manager sidecar-dns
#
# Never `kubectl delete` this: it names CoreDNS's Deployment. docs/install.md says how to remove it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

components:
  - ../settings

resources:
  - container.yaml

patches:
  - path: no-prune.yaml
    target:
      kind: Deployment|ConfigMap
  # Leave this out if CoreDNS's own Corefile has the stub block, as with kOps's externalCoreFile.
  - path: stub-block.yaml

configMapGenerator:
  - name: sidecar-dns
    namespace: kube-system
    files:
      - Corefile
      - coredns.conf
