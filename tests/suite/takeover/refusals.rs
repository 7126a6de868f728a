//! A server that answers, but not usefully, must not pass for a working one or for a dead one.

use testbed::coredns::CoreDns;
use testbed::namespace::isolated;
use testbed::node::network::ip;
use testbed::node::pod::Pod;
use testbed::process::Process;
use testbed::scripted::Scripted;

const KUBE_DNS: &str = "203.0.113.2";
const SOA: &str = "answer \"{{ .Name }} 5 IN SOA ns. admin. 1 1 1 1 1\"";

#[test]
#[ignore = "needs root namespaces nsenter coredns"]
fn the_queries_stay_with_coredns_unless_we_can_do_as_well() {
    isolated(|| {
        let pod = Pod::behind_veth("veth0", 2);
        ip("address add 192.0.2.1 dev lo");
        let refusing = CoreDns::start("elsewhere.test:$PORT {\nbind $IP\nwhoami\n}");
        let (refusing, silent) = (refusing.site.dns.to_string(), Scripted::silent());
        let knows_all = format!("template IN SOA {{\n{SOA}\n}}");
        let blocks_the_node = format!("acl {{\nblock net 203.0.113.1\n}}\n{knows_all}");
        let other_domain = format!("template IN SOA corp.k8s {{\n{SOA}\n}}");
        // Its own upstream is out of reach.
        let cut_off = format!("{other_domain}\nforward . 192.0.2.1");
        let _unanswered = std::net::UdpSocket::bind("192.0.2.1:53").unwrap();
        for (kube_dns, outside, domain, cause) in [
            (&knows_all, &*refusing, "", "refuses our queries for ."),
            (&blocks_the_node, KUBE_DNS, "", "refuses our queries for cluster.local."),
            (&cut_off, &silent.address.to_string(), "", "has not answered"),
            (&other_domain, &refusing, "corp.k8s", "does not know corp.k8s"),
        ] {
            let site = crate::site();
            let corefile = site.files.write("kube-dns", format!(". {{\n{kube_dns}\n}}"));
            let coredns = Process::spawn(pod.command("coredns").arg("-conf").arg(corefile));
            coredns.wait_for_log("CoreDNS-");
            site.write_corefile(&format!(
                "cluster.local:$PORT {{\nbind $IP\nforward . {KUBE_DNS}\n}}\n.:$PORT {{\nbind $IP\nforward . {outside}\n}}"
            ));
            let mut serve = site.serve_command();
            let server =
                Process::spawn(serve.args(["--intercept", KUBE_DNS]).env("CLUSTER_DOMAIN", domain));
            server.wait_for_log(cause);
            assert!(server.log().contains("leaving the queries to CoreDNS"), "{}", server.log());
        }
    });
}
