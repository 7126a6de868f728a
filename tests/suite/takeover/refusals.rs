//! Whether an address is held is asked as a client's query would be.

use testbed::coredns::CoreDns;
use testbed::namespace::{add_address, isolated};
use testbed::node::pod::Pod;
use testbed::pods::{LOCAL_IP, nft};
use testbed::process::Process;
use testbed::scratch::Scratch;
use testbed::scripted::Scripted;

const KUBE_DNS: &str = "203.0.113.2";
const SOA: &str = "answer \"{{ .Name }} 5 IN SOA ns. admin. 1 1 1 1 1\"";

#[test]
#[ignore = "needs root namespaces nsenter nft coredns"]
fn the_queries_stay_with_coredns_unless_we_can_do_as_well() {
    isolated(|| {
        let pod = Pod::behind_veth("veth0", 2);
        [LOCAL_IP, "192.0.2.1"].into_iter().for_each(add_address);
        let refusing = CoreDns::start("elsewhere.test:$PORT {\nbind $IP\nwhoami\n}");
        let knowing =
            CoreDns::start(&format!(".:$PORT {{\nbind $IP\ntemplate IN SOA {{\n{SOA}\n}}\n}}"));
        let (refusing, knowing, silent) = (refusing.site.dns, knowing.site.dns, Scripted::silent());
        let knows_all = format!("template IN SOA {{\n{SOA}\n}}");
        let picky = format!("acl {{\nblock net 192.0.2.1\n}}\n{knows_all}");
        let other_domain = format!("template IN SOA corp.k8s {{\n{SOA}\n}}");
        let ignores_the_root = format!("acl {{\nblock type NS\n}}\n{knows_all}");
        nft(&format!(
            "table ip some {{ chain out {{ type filter hook output priority 0;
                ip daddr {KUBE_DNS} tcp dport 53 reject; ip daddr {0} udp dport {1} drop; }}; }}",
            knowing.ip(),
            knowing.port()
        ));
        for (kube_dns, forward, domain, cause) in [
            (&knows_all, format!("{refusing}"), "", Some("refuses our queries for names outside")),
            (&knows_all, format!("{}", silent.address), "", Some("has not answered")),
            (
                &other_domain,
                format!("{refusing}"),
                "corp.k8s",
                Some("refuses our queries for corp.k8s"),
            ),
            (&knows_all, format!("{KUBE_DNS} {{\nforce_tcp\n}}"), "", Some("has not answered")),
            (
                &picky,
                format!("{KUBE_DNS} {{\nsource_address 192.0.2.1\n}}"),
                "",
                Some("refuses our queries"),
            ),
            (&knows_all, format!("{knowing} {{\nforce_tcp\n}}"), "", None),
            (&ignores_the_root, KUBE_DNS.into(), "", None),
        ] {
            let files = Scratch::default();
            let corefile = files.write("kube-dns", format!(". {{\n{kube_dns}\n}}"));
            let coredns = Process::spawn(pod.command("coredns").arg("-conf").arg(corefile));
            coredns.wait_for_log("CoreDNS-");
            let server = crate::sidecar()
                .file("Corefile", &format!(". {{\nbind {LOCAL_IP}\nforward . {forward}\n}}"))
                .intercept(&[KUBE_DNS])
                .env("CLUSTER_DOMAIN", domain)
                .start();
            let fallback = server.json(&["status"])["fallback"].take();
            assert!(
                cause.map_or(fallback.is_null(), |it| fallback.to_string().contains(it)),
                "{forward}: {fallback}"
            );
        }
    });
}
