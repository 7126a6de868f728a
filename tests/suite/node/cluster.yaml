# A cluster as it is without us: CoreDNS, named and mounted as kOps has it, and one ordinary pod.
apiVersion: v1
kind: ServiceAccount
metadata: { name: coredns, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: coredns }
rules:
  - apiGroups: ["", discovery.k8s.io]
    resources: [endpoints, endpointslices, namespaces, pods, services]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: coredns }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: coredns }
subjects:
  - { kind: ServiceAccount, name: coredns, namespace: kube-system }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: coredns, namespace: kube-system }
spec:
  selector:
    matchLabels: { k8s-app: kube-dns }
  template:
    metadata:
      labels: { k8s-app: kube-dns }
    spec:
      serviceAccountName: coredns
      dnsPolicy: Default
      # Nothing here waits on a lameduck.
      terminationGracePeriodSeconds: 1
      containers:
        - name: coredns
          image: localhost/coredns:test
          args: [-conf, /etc/coredns/Corefile]
          resources:
            requests: { cpu: 100m }
          readinessProbe:
            httpGet: { path: /ready, port: 8181 }
            periodSeconds: 1
          volumeMounts:
            - { name: config-volume, mountPath: /etc/coredns, readOnly: true }
      volumes:
        - name: config-volume
          configMap: { name: coredns }
---
apiVersion: v1
kind: Service
metadata: { name: kube-dns, namespace: kube-system }
spec:
  selector: { k8s-app: kube-dns }
  clusterIP: $CLUSTER_DNS
  clusterIPs: [$ALL_DNS]
  ipFamilyPolicy: PreferDualStack
  ports:
    - { name: dns, port: 53, protocol: UDP }
    - { name: dns-tcp, port: 53 }
---
apiVersion: v1
kind: Pod
metadata: { name: ordinary, namespace: default }
spec:
  containers:
    - { name: client, image: "localhost/client:test" }
---
# As every pod is where the kubelet's clusterDNS names the DaemonSet.
apiVersion: v1
kind: Pod
metadata: { name: node-local, namespace: default }
spec:
  dnsPolicy: None
  dnsConfig:
    nameservers: [$LOCAL_IP]
    searches: [default.svc.cluster.local, svc.cluster.local, cluster.local]
    options:
      - { name: ndots, value: "5" }
  containers:
    - { name: client, image: "localhost/client:test" }
