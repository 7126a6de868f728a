# The API server's own EndpointSlice is in default; those that kOps labels are in kube-system.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sidecar-dns
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sidecar-dns-apiserver
  namespace: default
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sidecar-dns-apiserver
  namespace: default
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sidecar-dns-apiserver
subjects:
  - kind: ServiceAccount
    name: sidecar-dns
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sidecar-dns
  namespace: kube-system
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sidecar-dns
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sidecar-dns
subjects:
  - kind: ServiceAccount
    name: sidecar-dns
    namespace: kube-system
