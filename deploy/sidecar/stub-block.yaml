# Starts CoreDNS from coredns.conf, which imports its own Corefile and adds the stub block.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coredns
  namespace: COREDNS_NAMESPACE
spec:
  template:
    spec:
      containers:
        - name: coredns
          args: [-conf, /etc/sidecar-dns/coredns.conf]
          env:
            - name: CLUSTER_NAME
              valueFrom:
                configMapKeyRef:
                  name: sidecar-dns-settings
                  key: CLUSTER_NAME
          volumeMounts:
            - { name: sidecar-dns-config, mountPath: /etc/sidecar-dns, readOnly: true }
