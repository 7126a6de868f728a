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
          args: [-conf, /etc/sidecar-dns/Corefile, --http-ip=$(NODE_IP), --http-ip=127.0.0.1, --intercept, $(CLUSTER_DNS), --intercept, kube-system/kube-dns]
          # Only a process that reads no packet keeps the last four.
          securityContext:
            capabilities:
              add: [DAC_OVERRIDE, NET_BIND_SERVICE, SYS_ADMIN, NET_ADMIN, NET_RAW, BPF]
          volumeMounts:
            - { name: sidecar-dns-netns, mountPath: /var/run/netns, readOnly: true, mountPropagation: HostToContainer }
          # The server does not listen while another program has its address, and may rightly wait for ever.
          startupProbe:
            httpGet: { path: /health, port: 9254 }
            periodSeconds: 1
            failureThreshold: 100000000
          # While a server hangs, our own names do not resolve.
          livenessProbe:
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
            terminationGracePeriodSeconds: 2
        - name: watch-node
          args: [setup-node, $(LOCAL_IP), --intercept, $(CLUSTER_DNS), --watch]
      volumes:
        - name: sidecar-dns-netns
          hostPath: { path: /var/run/netns, type: DirectoryOrCreate }
