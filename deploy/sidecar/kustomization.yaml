# A container in CoreDNS's pod:
#
#   deploy/sidecar/manage install
#
# `kubectl delete` must not find CoreDNS's Deployment here, or the ConfigMaps that its pods then need.
# So they are all in a namespace that cannot exist. Their names cannot exist either, since an overlay may
# change the namespace. `manage` corrects both.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: COREDNS_NAMESPACE
namePrefix: USE_MANAGE_

components:
  - ../hosts-file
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

transformers:
  - ../http-port
