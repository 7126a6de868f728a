# The one file to edit. Every mode reads it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

images:
  - name: sidecar-dns
    # No image is published: name the one that you pushed, here or in an overlay.
    newName: sidecar-dns
    newTag: 0.3.0

configMapGenerator:
  - name: sidecar-dns-settings
    namespace: kube-system
    literals:
      # As `kops get clusters` prints it. deploy/transparent can do without, and then serves no API names.
      - CLUSTER_NAME=demo.k8s.local
      # For health checks and metrics. An overlay that sets it needs the transformer ../http-port too.
      - HTTP_PORT=9254

      # These two are for deploy/daemonset and deploy/takeover.
      # Its address on every node. NodeLocal DNSCache has 169.254.20.10.
      - LOCAL_IP=169.254.20.11
      # The kube-dns Service's address.
      - CLUSTER_DNS=100.64.0.10

      # The rest is for deploy/transparent too.
      # The domain that CoreDNS serves.
      - CLUSTER_DOMAIN=cluster.local
      # Behind NAT64: DNS64=dns64, and the prefix unless it is 64:ff9b::/96.
      - DNS64=
      - DNS64_PREFIX=
      # KERNEL_CACHE=* makes deploy/daemonset answer repeated queries in the kernel. The other two always do.
      - KERNEL_CACHE=
      # Most names of a pod's search list are denied on the node, while CoreDNS's Corefile shows that to be right.
      # SEARCH_SHORTCUT=off never does so, and SEARCH_SHORTCUT=search_shortcut always does.
      - SEARCH_SHORTCUT=

replacements:
  - path: kernel-cache.yaml
