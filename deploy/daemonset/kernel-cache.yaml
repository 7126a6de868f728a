# What attaching to pods takes. Only a process that reads no packet keeps the capabilities.
- { op: add, path: /spec/template/spec/containers/0/securityContext/capabilities/add/-, value: SYS_ADMIN }
- { op: add, path: /spec/template/spec/containers/0/securityContext/capabilities/add/-, value: NET_ADMIN }
- { op: add, path: /spec/template/spec/containers/0/securityContext/capabilities/add/-, value: NET_RAW }
- { op: add, path: /spec/template/spec/containers/0/securityContext/capabilities/add/-, value: BPF }
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: { name: sidecar-dns-netns, mountPath: /var/run/netns, readOnly: true, mountPropagation: HostToContainer }
- op: add
  path: /spec/template/spec/volumes/-
  value: { name: sidecar-dns-netns, hostPath: { path: /var/run/netns, type: DirectoryOrCreate } }
