//! The error message for a directive that this server does not have.

use crate::corefile::{Node, Problem, suggestion};

pub fn unknown_directive(node: &Node) -> Problem {
    let name = node.name();
    let advice = match name {
        "kubernetes" | "k8s_external" | "autopath" | "federation" => {
            "leave the cluster domain to CoreDNS, with `forward . CLUSTER_DNS_IP` in a block for it; for the API server's names use `endpoints`"
        }
        "auto" | "secondary" | "transfer" | "etcd" | "route53" | "azure" | "clouddns" | "nomad" => {
            "put the zone in a `file`, or `forward` the zone to a server that has it"
        }
        "dynupdate" => "`forward` the zone to a server that takes the updates",
        "proxy" | "grpc" => "use `forward`",
        "alternate" => "use the `next` or `failover` option of `forward`",
        "dnssec" | "sign" | "tsig" => {
            "sign on an authoritative server and `forward` to it; DNSSEC records pass through"
        }
        "tls" | "quic" | "https" | "https3" | "grpc_server" => {
            "we listen on plain UDP and TCP; for TLS to upstreams use `forward . tls://ADDRESS`"
        }
        "dnstap" | "trace" => "use `log`, `prometheus` and `sidecar-dns explain NAME`",
        "view" | "geoip" => "use `acl`, or blocks with different `bind` addresses",
        "minimal" | "timeouts" => {
            "remove it: answers from hosts are minimal, and timeouts are built in"
        }
        "erratic" | "header" | "local" | "on" | "proxyproto" | "shed" | "siit" => {
            "remove it, or `forward` the zones that need it to CoreDNS"
        }
        _ => {
            let mut hint = suggestion(name, &super::names());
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

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn each_gets_advice() {
        assert_errors(&[
            ("forwrad . 192.0.2.1", "unknown directive `forwrad`; did you mean `forward`?"),
            ("Cache", "did you mean `cache`?"),
            ("zzz", "`sidecar-dns -plugins` lists the directives"),
            ("multi{", "`{` needs a space before it"),
            ("kubernetes cluster.local", "leave the cluster domain to CoreDNS"),
            ("auto", "put the zone in a `file`"),
            ("proxy . 192.0.2.1", "use `forward`"),
            ("alternate NXDOMAIN . 192.0.2.1", "`next` or `failover`"),
            ("dnssec", "DNSSEC records pass through"),
            ("tls a b", "we listen on plain UDP and TCP"),
            ("view a", "use `acl`"),
            ("siit", "`siit` is a CoreDNS plugin"),
            ("dynupdate example.org", "a server that takes the updates"),
            ("minimal", "remove it"),
            ("erratic", "`erratic` is a CoreDNS plugin that sidecar-dns does not have"),
        ]);
    }
}
