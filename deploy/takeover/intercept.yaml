apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sidecar-dns
  namespace: kube-system
spec:
  template:
    spec:
      # Or a Corefile from NodeLocal DNSCache would forward to its kube-dns-upstream Service, which goes with it.
      enableServiceLinks: false
      initContainers:
        - name: setup-node
          args: [setup-node, $(LOCAL_IP), --intercept, $(CLUSTER_DNS)]
      containers:
        - name: sidecar-dns
          args: [-conf, /etc/sidecar-dns/Corefile, --kernel-cache=$(KERNEL_CACHE), --intercept, $(CLUSTER_DNS)]
          # The server listens only once it has taken over, and may rightly wait for ever.
          startupProbe:
            httpGet: { path: /health, port: 9254 }
            periodSeconds: 1
            failureThreshold: 100000000
          # A hung server keeps its sockets, and so the queries, until it is killed.
          livenessProbe:
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
            terminationGracePeriodSeconds: 2
        - name: watch-node
          args: [setup-node, $(LOCAL_IP), --intercept, $(CLUSTER_DNS), --watch]
