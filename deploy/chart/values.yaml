# docs/settings.md, in the repository, has the whole reference.

# transparent: a cache inside each pod's network, which takes no query away from the cluster's DNS
# stub:        pods behind a Service, for CoreDNS to forward internal.<clusterName> to
# takeover:    transparent, and an address on every node, localIP, that falls back to CoreDNS
# daemonset:   a cache on every node, at localIP alone
mode: stub

# As `kops get clusters` prints it. The stub needs it. Without it, the other modes serve no API names.
clusterName: ""

# For the node modes: runs the stub too.
stub:
  enabled: false
  # The values of these names at the top level are then for the DaemonSet alone.
  # nodeSelector: {}
  # affinity: {}
  # tolerations: []

# The Service of the cluster's DNS, as NAMESPACE/NAME.
dnsService: kube-system/kube-dns
# For takeover and daemonset: that Service's address. Helm finds it, unless it only renders the chart.
clusterDNS: ""
clusterDomain: cluster.local
# The address on every node. By default 169.254.20.11, or fd00:90de:d95::2 if clusterDNS is IPv6.
localIP: ""

# For transparent and takeover, who resolves names outside the cluster:
# cluster: CoreDNS
# node:    the node's resolvers, as with NodeLocal DNSCache. Policies on names, such as Cilium's, then stop working.
outsideNames: cluster

# For transparent and takeover: send a pod's query again when its reply is overdue.
retries: true

# For transparent: install it even where the chart finds that no node's pods ask dnsService.
skipResolverCheck: false

# For transparent: answer and retry nothing, and only report what the cache would save.
observeOnly: false

# For the node modes with a cache in the kernel: which pods get it. An empty list of namespaces means all.
# A pod with the annotation sidecar-dns/cache: "off" is always left out. Both need podNames.
pods:
  namespaces: []
  exceptNamespaces: []

# text or json
logFormat: text

# For the node modes. Sizes are in answers, and times in seconds.
cache:
  size: 9984
  ttl: 30
  denialSize: 9984
  denialTTL: 5

# For the node modes: end cached answers when a Service or a network policy changes. It takes a ClusterRole to list
# and watch Services, EndpointSlices and the policies.
serviceWatch: true
# For the node modes: `top` and `tail` show pods' names, and a changed network policy ends only its own namespace's
# cached answers. It takes a mount of /var/lib/cni/results, and DAC_OVERRIDE.
podNames: true

# For health checks and metrics. The node modes take this port on the node's address and on 127.0.0.1.
httpPort: 9254

# Where the container runtime keeps pods' network namespaces.
netnsDir: /var/run/netns

# Serve the node's /etc/hosts beside the EndpointSlices. Without it, the stub passes Pod Security "restricted".
hostsFile: true

# For the node modes, behind NAT64.
dns64:
  enabled: false
  prefix: 64:ff9b::/96

# For daemonset: ["*"] answers repeated queries in the kernel. The other node modes always do.
kernelCache: []
# For the node modes: deny most names of a pod's search list on the node. `auto` does so only while
# the Corefile in dnsConfigMap shows it to be right, and takes a Role for that ConfigMap. Also true or false.
searchShortcut: auto
# Empty means kube-system/coredns for the default dnsService, and otherwise the same name as dnsService.
dnsConfigMap: ""

# More directives for every server block, such as `log`.
extraDirectives: ""
# More server blocks. In the node modes, give each `import common`.
extraCorefile: ""
# Replaces the generated Corefile. It must have `health` on httpPort, and in the stub `ready` there too and DNS on port 1053.
corefile: ""

image:
  # Required. No image is published: name the one that you pushed.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: ""
imagePullSecrets: []

# For the server's container. Each replaces only its own default, and 0 removes it.
resources: {}

# For the DaemonSet. By default the old pod stops only once the new one serves beside it.
updateStrategy: {}

# For the pod. Under enforcing SELinux, the node modes need { type: spc_t }.
seLinuxOptions: {}
appArmorProfile: {}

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
  # For the pod that tests the cache. By default the release's, or else one whose pods get the cache.
  namespace: ""
