apiVersion: apps/v1
kind: Deployment
metadata:
  name: sidecar-dns
  namespace: kube-system
spec:
  replicas: 2
  # A new pod that fails soon after it is ready stops the rollout.
  minReadySeconds: 10
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels:
      k8s-app: sidecar-dns-stub
  template:
    metadata:
      labels:
        k8s-app: sidecar-dns-stub
      annotations:
        kubectl.kubernetes.io/default-container: sidecar-dns
        prometheus.io/scrape: "true"
        prometheus.io/port: "9254"
    spec:
      serviceAccountName: sidecar-dns
      priorityClassName: sidecar-dns
      # The node's resolvers: the cluster's would lead back here.
      dnsPolicy: Default
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - { key: CriticalAddonsOnly, operator: Exists }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              k8s-app: sidecar-dns-stub
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              k8s-app: sidecar-dns-stub
      # ../hosts-file adds one.
      initContainers: []
      containers:
        - name: sidecar-dns
          image: sidecar-dns
          args: [-conf, /etc/sidecar-dns/Corefile]
          envFrom:
            - configMapRef:
                name: sidecar-dns-settings
          env:
            # ../http-port sets it, together with the probes' port.
            - { name: HTTP_PORT, value: "9254" }
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          # Unless both name their protocol, any patch by kustomize merges the two DNS ports into one.
          ports:
            - { name: dns, containerPort: 1053, protocol: UDP }
            - { name: dns-tcp, containerPort: 1053, protocol: TCP }
            - { name: metrics, containerPort: 9254 }
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: metrics }
          resources:
            requests: { cpu: 10m, memory: 16Mi }
            limits: { cpu: "1", memory: 64Mi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - { name: sidecar-dns-config, mountPath: /etc/sidecar-dns, readOnly: true }
            - { name: sidecar-dns-tmp, mountPath: /tmp }
      volumes:
        - name: sidecar-dns-config
          configMap:
            name: sidecar-dns
        # For the control socket and the last known endpoints. It outlives a container.
        - name: sidecar-dns-tmp
          emptyDir:
            sizeLimit: 8Mi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sidecar-dns
  namespace: kube-system
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      k8s-app: sidecar-dns-stub
