# With a critical class, an upgrade's extra pod would evict a workload from a full node.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: sidecar-dns
# The highest that is not reserved for the system.
value: 1000000000
preemptionPolicy: Never
description: For sidecar-dns. Its pods go first in the scheduler's queue, but evict no other pod.
