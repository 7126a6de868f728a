# These load the kernel cache's program, and are then given up.
- { op: add, path: /spec/template/spec/containers/0/securityContext/capabilities/add/-, value: BPF }
- { op: add, path: /spec/template/spec/containers/0/securityContext/capabilities/add/-, value: NET_ADMIN }
