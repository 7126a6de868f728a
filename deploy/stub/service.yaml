apiVersion: v1
kind: Service
metadata:
  name: sidecar-dns
  namespace: kube-system
  labels:
    k8s-app: sidecar-dns-stub
    app.kubernetes.io/name: sidecar-dns
spec:
  selector:
    k8s-app: sidecar-dns-stub
  ports:
    - { name: dns, port: 53, targetPort: dns, protocol: UDP }
    - { name: dns-tcp, port: 53, targetPort: dns-tcp, protocol: TCP }
    - { name: metrics, port: 9254, targetPort: metrics }
