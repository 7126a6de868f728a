{{- define "sidecar-dns.priorityClass" }}
{{- if include "sidecar-dns.hasOwnPriority" . -}}
# With a critical class, an upgrade's extra pod would evict a workload from a full node.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- omit (include "sidecar-dns.metadata" (dict "root" .) | fromYaml) "namespace" | toYaml | nindent 2 }}
# The highest that is not reserved for the system.
value: 1000000000
preemptionPolicy: Never
description: For sidecar-dns. Its pods go first in the scheduler's queue, but evict no other pod.
{{- end }}
{{- end }}

{{- include "sidecar-dns.eachWorkload" (dict "root" . "template" "sidecar-dns.priorityClass") }}
