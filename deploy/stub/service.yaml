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
    # By number, since a client-side apply can turn the pods' UDP port into TCP; see CHANGELOG.md.
    - { name: dns, port: 53, targetPort: 1053, protocol: UDP }
    - { name: dns-tcp, port: 53, targetPort: 1053, protocol: TCP }
    - { name: metrics, port: 9254, targetPort: metrics }
