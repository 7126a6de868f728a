# docs/chart.md, in the repository, has the whole reference.

# stub:      pods behind a Service, for CoreDNS to forward internal.<clusterName> to
# daemonset: a cache on every node, at localIP
# takeover:  the same, answering at clusterDNS too, and falling back to CoreDNS
mode: stub

# Required. As `kops get clusters` prints it.
clusterName: ""

# Required for daemonset and takeover: the address of the kube-dns Service.
clusterDNS: ""
clusterDomain: cluster.local
# The address on every node. By default 169.254.20.11, or fd00:90de:d95::2 if clusterDNS is IPv6.
localIP: ""

# Serve the node's /etc/hosts beside the EndpointSlices. Without it, the stub passes Pod Security "restricted".
hostsFile: true

# For daemonset and takeover, behind NAT64.
dns64:
  enabled: false
  prefix: 64:ff9b::/96

# For daemonset and takeover: the pods' interfaces, such as ["veth*"], to answer repeated queries in the kernel.
# It answers before NetworkPolicy is applied.
kernelCache: []
# For daemonset and takeover: deny most names of a pod's search list on the node.
searchShortcut: false

# More directives for every server block, such as `log`.
extraDirectives: ""
# More server blocks. In daemonset and takeover, give each `import common`.
extraCorefile: ""
# Replaces the generated Corefile. It must have `health :9254`, and in the stub `ready :9254` and port 1053.
corefile: ""

image:
  # No image is published: name the one that you pushed.
  repository: sidecar-dns
  # By default the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: ""
imagePullSecrets: []

# For the server's container. Each replaces only its own default, and 0 removes it.
resources: {}

# For the stub.
replicas: 2
service:
  # With a fixed address, CoreDNS's block outlasts a reinstall.
  clusterIP: ""
  annotations: {}

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
podLabels: {}
podAnnotations: {}
# These three have a default for each mode, which any value replaces, even an empty one.
# tolerations: []
# topologySpreadConstraints: []
# priorityClassName: ""

# These two need the Prometheus operator.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
alerts:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# For the stub. Policies do not apply to pods in the node's network.
networkPolicy:
  enabled: false
  # Peers that may read the metrics. By default, all.
  metricsFrom: []
  apiServerPorts: [443, 6443]
  extraEgress: []

test:
  # For `helm test`: any image with busybox on its PATH.
  image: busybox:1.37
