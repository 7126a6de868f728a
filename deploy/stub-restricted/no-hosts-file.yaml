apiVersion: apps/v1
kind: Deployment
metadata:
  name: sidecar-dns
  namespace: kube-system
spec:
  template:
    spec:
      containers:
        - name: sidecar-dns
          volumeMounts:
            - { mountPath: /node/etc/hosts, $patch: delete }
      volumes:
        - { name: sidecar-dns-hosts, $patch: delete }
