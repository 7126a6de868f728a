apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sidecar-dns
spec:
  template:
    spec:
      containers:
        - name: sidecar-dns
          volumeMounts:
            - { mountPath: /node/etc/hosts, $patch: delete }
      volumes:
        - name: sidecar-dns-config
          configMap:
            items: [{ key: Corefile, path: Corefile }]
        - { name: sidecar-dns-hosts, $patch: delete }
