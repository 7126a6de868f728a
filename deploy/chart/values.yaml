# docs/settings.md, in the repository, explains every value.

# How the server runs. All but stub are "node modes", which run a server on every node.
# stub:        a Deployment and a Service, to which CoreDNS forwards the names under internal.<clusterName>
# transparent: the transparent cache, which answers a pod's repeated queries inside that pod's network.
#              All other queries go on to CoreDNS.
# takeover:    the transparent cache, and also a cache at localIP on every node, which falls back to CoreDNS
# daemonset:   only a cache at localIP on every node, with no fallback
mode: stub

# The cluster's name, as `kops get clusters` prints it. The stub requires it.
# Without it, the node modes do not serve the API server's name.
clusterName: ""

# For the node modes: also run the stub.
stub:
  enabled: false
  # Where that stub's pods run. The top-level values of the same names then apply only to the DaemonSet.
  # nodeSelector: {}
  # affinity: {}
  # tolerations: []
  # priorityClassName: ""

# The Service of the cluster's DNS, as NAMESPACE/NAME.
dnsService: kube-system/kube-dns
# For takeover and daemonset: that Service's address. Helm looks it up, except under `helm template`.
clusterDNS: ""
clusterDomain: cluster.local
# For takeover and daemonset: the address on every node at which the server listens.
# By default 169.254.20.11, or fd00:90de:d95::2 if clusterDNS is IPv6.
localIP: ""

# For transparent and takeover: who resolves names outside the cluster.
# cluster: CoreDNS
# node:    the node's resolvers, as with NodeLocal DNSCache. Network policies that match DNS names, such as
#          Cilium's, then stop working.
outsideNames: cluster

# For transparent and takeover: retry a pod's query when its reply is overdue.
retries: true

# For transparent: install even if the chart finds that pods ask a resolver other than dnsService.
skipResolverCheck: false

# For transparent: answer and retry nothing, and only report what the cache would save.
observeOnly: false

# Which namespaces' pods get the transparent cache. If `namespaces` is empty, all but `exceptNamespaces` do.
# A pod with the annotation sidecar-dns/cache: "off" is always left out. The lists and the annotation need podNames.
pods:
  namespaces: []
  exceptNamespaces: []

# The format of the server's log and of the query log: text or json.
logFormat: text

# For the node modes: how many answers to cache, and the longest time to keep one, in seconds.
# A denial is a negative answer: NXDOMAIN, or no record of the type.
cache:
  size: 9984
  ttl: 30
  denialSize: 9984
  denialTTL: 5

# For the node modes: drop cached answers when a Service or a network policy changes. This adds a ClusterRole to list
# and watch Services, EndpointSlices and network policies.
serviceWatch: true
# For the node modes: let the server learn pods' names. `top` and `tail` then show them, and a changed network policy
# drops only the cached answers of its own namespace. This mounts /var/lib/cni/results and adds DAC_OVERRIDE.
podNames: true

# The port for health checks and metrics. The node modes open it on the node's address and on 127.0.0.1.
httpPort: 9254

# Where the container runtime keeps pods' network namespaces.
netnsDir: /var/run/netns

# Serve names from the node's /etc/hosts as well as from EndpointSlices. If this is false, the stub mounts nothing
# from the node, and meets the Pod Security level "restricted".
hostsFile: true

# For the node modes, in a cluster behind NAT64: make AAAA records for names that have only IPv4 addresses.
dns64:
  enabled: false
  prefix: 64:ff9b::/96

# For daemonset: ["*"] adds the transparent cache's BPF program, which answers repeated queries in the kernel.
# The other node modes always have it.
kernelCache: []
# For the node modes: answer NXDOMAIN on the node for the names in a pod's search list that cannot exist.
# `auto` does so only while CoreDNS's Corefile makes it safe, and adds a Role to read dnsConfigMap.
# `true` always does so, and `false` never does.
searchShortcut: auto
# The ConfigMap with CoreDNS's Corefile, as NAMESPACE/NAME. By default kube-system/coredns, or the same as
# dnsService if you have changed that.
dnsConfigMap: ""

# Directives to add to every block of the generated Corefile, such as `log`.
extraDirectives: ""
# Blocks to add to the generated Corefile. In the node modes, give each the line `import common`.
extraCorefile: ""
# A whole Corefile, to use in place of the generated one. It must have `health` on httpPort.
# In the stub, it must also have `ready` on httpPort, and serve DNS on port 1053.
corefile: ""

image:
  # Required. No image is published: name the one that you pushed.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: ""
imagePullSecrets: []

# The requests and limits of the server's container. Each replaces only its own default, and 0 removes it.
resources: {}

# The DaemonSet's update strategy. By default the old pod stops only after the new one is serving beside it.
updateStrategy: {}

# For the pod's security context. Under enforcing SELinux, the node modes need { type: spc_t }.
seLinuxOptions: {}
appArmorProfile: {}

# For the stub: the number of pods, and their Service.
replicas: 2
service:
  # With a fixed address, the block that you added to CoreDNS's Corefile stays valid after a reinstall.
  clusterIP: ""
  annotations: {}

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
podLabels: {}
podAnnotations: {}
# The next three have a default for each mode. Any value that you set replaces it, even an empty one.
# tolerations: []
# topologySpreadConstraints: []
# priorityClassName: ""

# A PodMonitor for the metrics, and a PrometheusRule with the alerts. Both need the Prometheus operator.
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

# A NetworkPolicy for the stub's pods. The node modes run in the node's network, where policies do not apply.
networkPolicy:
  enabled: false
  # Peers that may read the metrics. By default, all.
  metricsFrom: []
  apiServerPorts: [443, 6443]
  extraEgress: []

test:
  # For `helm test`: any image with busybox on its PATH.
  image: busybox:1.37
  # The namespace of the pod that tests the cache. By default the release's, or if its pods do not get the cache,
  # one whose pods do.
  namespace: ""
