apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sidecar-dns
spec:
  template:
    spec:
      initContainers: null
      containers:
        - name: sidecar-dns
          volumeMounts:
            - { mountPath: /node/etc, $patch: delete }
        - { name: watch-hosts, $patch: delete }
      volumes:
        - name: sidecar-dns-config
          configMap:
            items: [{ key: Corefile, path: Corefile }]
        - { name: sidecar-dns-etc, $patch: delete }
        - { name: sidecar-dns-hosts, $patch: delete }
        - { name: sidecar-dns-hosts-copy, $patch: delete }
