//! What to say about a directive that we do not have.

use super::problem::suggestion;
use super::syntax::Node;
use super::{DIRECTIVES, Problem};

pub(super) fn explain(node: &Node) -> Problem {
    let name = node.name();
    let advice = match name {
        "kubernetes" | "k8s_external" | "autopath" | "federation" => {
            "leave the cluster domain to CoreDNS, with `forward . CLUSTER_DNS_IP` in a block for it; for the API server's names use `endpoints`"
        }
        "file" | "auto" | "secondary" | "transfer" | "etcd" | "route53" | "azure" | "clouddns"
        | "nomad" => {
            "put addresses in a `hosts` file, or `forward` the zone to a server that has it"
        }
        "template" | "rewrite" => {
            "for fixed addresses use `hosts`, which takes inline entries and wildcards; to deny names use `acl`"
        }
        "proxy" | "grpc" => "use `forward`",
        "alternate" => "use the `next` or `failover` option of `forward`",
        "dnssec" | "sign" | "tsig" => {
            "sign on an authoritative server and `forward` to it; DNSSEC records pass through"
        }
        "tls" | "quic" | "https" | "https3" | "grpc_server" => {
            "we listen on plain UDP and TCP; for TLS to upstreams use `forward . tls://ADDRESS`"
        }
        "dnstap" | "trace" | "pprof" => "use `log`, `prometheus` and `sidecar-dns explain NAME`",
        "view" | "geoip" | "metadata" => "use `acl`, or blocks with different `bind` addresses",
        "any" | "minimal" | "cancel" | "timeouts" => {
            "remove it: local answers are minimal, ANY follows RFC 8482, and timeouts are built in"
        }
        "root" => "write full paths",
        "chaos" | "dns64" | "erratic" | "header" | "local" | "nsid" | "on" | "whoami" => {
            "remove it, or `forward` the zones that need it to CoreDNS"
        }
        _ => {
            let mut hint = suggestion(name, DIRECTIVES);
            if name.ends_with('{') {
                hint = "; `{` needs a space before it".into();
            } else if hint.is_empty() {
                hint = "; `sidecar-dns -plugins` lists the directives".into();
            }
            return node.at.error(format!("unknown directive `{name}`{hint}"));
        }
    };
    node.at.error(format!("`{name}` is a CoreDNS plugin that sidecar-dns does not have: {advice}"))
}
