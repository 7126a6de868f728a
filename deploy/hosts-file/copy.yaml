# Only a mount of the whole folder shows a hosts file that is replaced by a rename.
# These two containers get that mount, because they read no packets.
- op: add
  path: /spec/template/spec/initContainers/-
  value: &copy
    name: copy-hosts
    image: sidecar-dns
    args: [copy-hosts, /node/etc, /copy/hosts, --fallback, /node/hosts]
    resources:
      requests: { cpu: 1m, memory: 4Mi }
      limits: { cpu: "1", memory: 96Mi }
    securityContext:
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities:
        drop: [ALL]
      seccompProfile:
        type: RuntimeDefault
    volumeMounts:
      - { name: sidecar-dns-etc, mountPath: /node/etc, readOnly: true }
      - { name: sidecar-dns-hosts, mountPath: /node/hosts, readOnly: true }
      - { name: sidecar-dns-hosts-copy, mountPath: /copy }
- op: add
  path: /spec/template/spec/containers/-
  value:
    <<: *copy
    name: watch-hosts
    args: [copy-hosts, /node/etc, /copy/hosts, --fallback, /node/hosts, --watch]
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: { name: sidecar-dns-hosts-copy, mountPath: /node/etc, readOnly: true }
- op: add
  path: /spec/template/spec/volumes/-
  value: { name: sidecar-dns-etc, hostPath: { path: /etc, type: Directory } }
# For a node whose hosts file is a link out of /etc.
- op: add
  path: /spec/template/spec/volumes/-
  value: { name: sidecar-dns-hosts, hostPath: { path: /etc/hosts, type: File } }
# Room for the largest hosts file, and its next version.
- op: add
  path: /spec/template/spec/volumes/-
  value: { name: sidecar-dns-hosts-copy, emptyDir: { sizeLimit: 130Mi } }
