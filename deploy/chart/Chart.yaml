apiVersion: v2
name: sidecar-dns
description: A cluster's internal API names for its pods, as a stub domain or from a DNS cache on every node
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"
keywords: [dns, kops, coredns]
