apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sidecar-dns
  namespace: kube-system
spec:
  # A new pod that fails soon after it is ready stops the rollout.
  minReadySeconds: 5
  # The old pod stops only once the new one serves beside it.
  updateStrategy:
    rollingUpdate: { maxSurge: 10%, maxUnavailable: 0 }
  selector:
    matchLabels:
      k8s-app: sidecar-dns-node
  template:
    metadata:
      labels:
        k8s-app: sidecar-dns-node
      annotations:
        kubectl.kubernetes.io/default-container: sidecar-dns
        prometheus.io/scrape: "true"
        prometheus.io/port: "9254"
    spec:
      serviceAccountName: sidecar-dns
      # Pods that ask LOCAL_IP may have no DNS without this pod, so it may evict another.
      priorityClassName: system-node-critical
      # The node's resolvers: the cluster's would lead back here.
      dnsPolicy: Default
      nodeSelector:
        kubernetes.io/os: linux
      # Fargate's nodes and virtual nodes run no DaemonSets, so a pod would stay Pending there.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - { key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate] }
                  - { key: type, operator: NotIn, values: [virtual-kubelet] }
      hostNetwork: true
      tolerations:
        - operator: Exists
      initContainers:
        - name: setup-node
          image: sidecar-dns
          args: [setup-node, $(LOCAL_IP)]
          envFrom:
            - configMapRef:
                name: sidecar-dns-settings
          resources:
            requests: { cpu: 10m, memory: 16Mi }
            limits: { cpu: "1", memory: 64Mi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
            seccompProfile:
              type: RuntimeDefault
      containers:
        # No ports are declared: they would become host ports, and keep the new pod off the node.
        - name: sidecar-dns
          image: sidecar-dns
          # On every address, our HTTP port would keep kubespray's node cache from starting.
          args: [-conf, /etc/sidecar-dns/Corefile, --http-ip=$(NODE_IP), --http-ip=127.0.0.1, --kernel-cache=$(KERNEL_CACHE)]
          envFrom:
            - configMapRef:
                name: sidecar-dns-settings
          env:
            # ../http-port sets it, together with the probes' port.
            - { name: HTTP_PORT, value: "9254" }
            # For the metrics' label `pod`. In an upgrade, the old and the new pod have one address.
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          # Over HTTP, the old pod could answer for the new one. The control socket is this pod's own.
          readinessProbe:
            exec:
              command: [/sidecar-dns, status]
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: 9254 }
          resources:
            requests: { cpu: 25m, memory: 32Mi }
            limits: { cpu: "1", memory: 128Mi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [DAC_OVERRIDE, NET_BIND_SERVICE]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - { name: sidecar-dns-config, mountPath: /etc/sidecar-dns, readOnly: true }
            - { name: sidecar-dns-tmp, mountPath: /tmp }
            - { name: sidecar-dns-cni, mountPath: /var/lib/cni/results, readOnly: true }
        # Puts back what is removed from the node. It reads no packets.
        - name: watch-node
          image: sidecar-dns
          args: [setup-node, $(LOCAL_IP), --watch]
          envFrom:
            - configMapRef:
                name: sidecar-dns-settings
          resources:
            requests: { cpu: 1m, memory: 8Mi }
            limits: { cpu: "1", memory: 64Mi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
            seccompProfile:
              type: RuntimeDefault
      volumes:
        - name: sidecar-dns-config
          configMap:
            name: sidecar-dns
        # For the control socket and the last known endpoints. It outlives a container.
        - name: sidecar-dns-tmp
          emptyDir:
            sizeLimit: 8Mi
        # Pods' names. Reading them takes DAC_OVERRIDE, which the server itself gives up.
        - name: sidecar-dns-cni
          hostPath: { path: /var/lib/cni/results, type: DirectoryOrCreate }
