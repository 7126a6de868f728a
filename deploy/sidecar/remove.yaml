# Gives CoreDNS its own Corefile back. The API server drops what else this field manager had added.
#
#   kubectl apply -f deploy/sidecar/remove.yaml --server-side --field-manager sidecar-dns
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coredns
  namespace: kube-system
spec:
  template:
    spec:
      containers:
        - name: coredns
          args: [-conf, /etc/coredns/Corefile]
