# Only our part of CoreDNS's Deployment; the API server merges it with the rest.
# CoreDNS's ServiceAccount may already list and watch EndpointSlices.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coredns
  namespace: COREDNS_NAMESPACE
  annotations:
    # kubectl would hand us every field of whoever owns this annotation, and our next apply would remove them.
    kubectl.kubernetes.io/last-applied-configuration: "{}"
spec:
  template:
    spec:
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
          ports:
            - { name: sidecar-metrics, containerPort: 9254 }
          # No readiness probe: trouble with our sources must not take CoreDNS out of service.
          livenessProbe:
            httpGet: { path: /health, port: sidecar-metrics }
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
