# The one file to edit. Every shape reads it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

images:
  - name: sidecar-dns
    # No image is published: name the one that you pushed, here or in an overlay.
    newName: sidecar-dns
    newTag: 0.1.0

configMapGenerator:
  - name: sidecar-dns-settings
    namespace: kube-system
    literals:
      # As `kops get clusters` prints it.
      - CLUSTER_NAME=demo.k8s.local

      # The rest is for deploy/daemonset and deploy/takeover.
      # Its address on every node. NodeLocal DNSCache has 169.254.20.10.
      - LOCAL_IP=169.254.20.11
      # The kube-dns Service's address, and the domain that CoreDNS serves.
      - CLUSTER_DNS=100.64.0.10
      - CLUSTER_DOMAIN=cluster.local
      # Behind NAT64: DNS64=dns64, and the prefix unless it is 64:ff9b::/96.
      - DNS64=
      - DNS64_PREFIX=
      # The pods' interfaces, such as veth*, to answer repeated queries in the kernel. Read docs/kernel-cache.md first.
      - KERNEL_CACHE=
      # SEARCH_SHORTCUT=search_shortcut denies most names of a pod's search list on the node.
      - SEARCH_SHORTCUT=

replacements:
  - path: kernel-cache.yaml
