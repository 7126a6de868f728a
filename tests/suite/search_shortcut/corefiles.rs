//! CoreDNS's Corefile decides whether the shortcut is on.

use serde_json::{Value, json};
use testbed::dns::{self, ResponseCode};
use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{SERVICE_NAME, ip};
use testbed::process::{command, run};
use testbed::wait::wait_until;

use super::fixture::*;

/// Each Corefile below answers it, and denies its parent.
const NAME: &str = "db.legacy.cluster.local";
const HOSTS: &str = "hosts hosts { \n fallthrough \n }";
const TEMPLATE: &str =
    "template IN A db.legacy.cluster.local {\nanswer \"{{ .Name }} 30 IN A 192.0.2.7\"\n}";

fn write_files(world: &World) {
    let files = &world.cluster().files;
    files.write("hosts", format!("192.0.2.7 {NAME}\n"));
    files.write("zone", "@ 30 SOA ns admin 1 60 60 60 30\n@ 30 NS ns\n@ 30 A 192.0.2.7\n");
    files.write("resolv.conf", "search cluster.local test\nnameserver 127.0.0.1\n");
    files.write("a.override", HOSTS);
    files.write("a.server", format!("{NAME}:53 {{\n{TEMPLATE}\n}}\n"));
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter coredns etcd kube-apiserver kube-proxy kubectl"]
fn a_name_that_coredns_adds_is_never_denied() {
    isolated(|| {
        let mut world = World::start();
        write_files(&world);
        let server = world.serve(QUICK);
        let forced = crate::site()
            .start_block(&format!("cache\nsearch_shortcut cluster.local\nforward . {CLUSTER_DNS}"));
        let (clients, control) = (world.clients(&server), [Client::of_socket(&forced)]);
        world.wait_for_shortcut(&clients, "legacy");
        assert_eq!(server.metric("sidecar_dns_search_shortcut_on", &[]), 1.0);
        assert!(
            clients
                .iter()
                .all(|it| it.agrees_with_coredns(NAME) && it.ask(NAME).answers.is_empty())
        );

        let before = |block: String| format!("{block}\n{}", corefile(""));
        let outside = TEMPLATE.replace(NAME, "db.legacy.test");
        let view = format!(".:53 {{\nview one {{\nexpr name() == '{NAME}.'\n}}\n{TEMPLATE}\n}}");
        let has_view = run(command("coredns").arg("-plugins")).contains("view");
        for (cause, line, text) in [
            ("`hosts`", 2, corefile(HOSTS)),
            ("`rewrite`", 2, corefile(&format!("rewrite name {NAME} {SERVICE_NAME}"))),
            ("`template`", 2, corefile(TEMPLATE)),
            (
                "`autopath`",
                2,
                corefile(&format!(
                    "autopath resolv.conf\n{outside}\ntemplate ANY ANY test legacy {{\nrcode NXDOMAIN\n}}"
                )),
            ),
            (
                "`fallthrough`",
                4,
                corefile("")
                    .replace("pods insecure", &format!("fallthrough {NAME}"))
                    .replace(RELOAD, &format!("file zone {NAME}")),
            ),
            ("this block serves a part", 1, before(format!("{NAME}:53 {{\nfile zone\n}}"))),
            ("`view`", 2, before(view)),
            ("`import`", 2, corefile("import *.override")),
            ("`import`", 1, before("import *.server".into())),
        ] {
            world.edit(&text);
            let found = wait_until_off(&server, &format!("kube-system/coredns:{line}: {cause}"));
            assert_eq!(found["line"], line, "{found}");
            assert_eq!(found["text"], text.lines().nth(line - 1).unwrap().trim());
            if cause == "`view`" && !has_view {
                continue;
            }
            world.restart_coredns(&text);
            for client in &clients {
                assert!(!client.ask_coredns(NAME).answers.is_empty(), "{text}");
                // These would teach a shortcut that is on about the parent.
                assert!((0..3).all(|_| !world.is_cut_short(client, "legacy")), "{text}");
                assert!(client.agrees_with_coredns(NAME), "{text}");
            }
            assert!(server.control(&["flush"]).status.success());

            // A shortcut that is always on gets this Corefile wrong.
            assert!(forced.control(&["flush"]).status.success());
            world.wait_for_shortcut(&control, "legacy");
            assert_eq!(
                control[0].ask(NAME).metadata.response_code,
                ResponseCode::NXDomain,
                "{text}"
            );
        }
        assert_eq!(server.metric("sidecar_dns_search_shortcut_on", &[]), 0.0);
        let status = server.control(&["status"]);
        let shown = "search_shortcut is off: kube-system/coredns:1: `import` adds files that only CoreDNS can read\n  import *.server\n";
        assert!(
            status.status.success() && String::from_utf8_lossy(&status.stdout).contains(shown),
            "{status:?}"
        );
        assert!(
            !server
                .process
                .log()
                .lines()
                .any(|it| it.contains("search_shortcut") && !it.contains("INFO"))
        );
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter coredns etcd kube-apiserver kube-proxy kubectl"]
fn it_is_off_while_a_replica_or_another_resolver_may_say_more_than_the_config_map() {
    isolated(|| {
        let mut world = World::start();
        write_files(&world);
        world.restart_coredns(&corefile(HOSTS));
        world.edit(&corefile(HOSTS));

        // A server starts just after the edit that removes `hosts`.
        world.edit(&corefile(""));
        let server = world.serve("");
        wait_until_off(&server, "was edited in the last 123 s");
        for client in &world.clients(&server) {
            assert!((0..3).all(|_| !world.is_cut_short(client, "legacy")));
            assert_eq!(dns::answers(&client.ask(NAME)), ["192.0.2.7"]);
        }
        let node = Client::of_socket(&server);
        world.mount(&corefile(""));
        wait_until("CoreDNS to reload", || world.coredns.log().contains("Reloading complete"));
        wait_until("the name to go", || {
            node.ask_coredns(NAME).metadata.response_code == ResponseCode::NXDomain
        });
        drop(server);

        // One that starts long after it does not wait.
        let fields = json!({ "f:data": { "f:Corefile": {} } });
        let manager = json!({
            "manager": "earlier", "operation": "Update", "apiVersion": "v1", "time": "2020-01-01T00:00:00Z",
            "fieldsType": "FieldsV1", "fieldsV1": fields,
        });
        world.cluster().call(
            "PATCH",
            CONFIG_MAP,
            &json!({ "metadata": { "managedFields": [manager] } }),
        );
        let server = world.serve("");
        wait_until_on(&server);
        drop(server);

        let server = world.serve(QUICK);
        wait_until_on(&server);
        ip(&format!("address add {CLUSTER_DNS} dev lo"));
        wait_until_off(&server, "is on the interface lo");
        ip("link add kube-ipvs0 type bridge");
        ip(&format!("address add {CLUSTER_DNS} dev kube-ipvs0"));
        ip(&format!("address delete {CLUSTER_DNS}/32 dev lo"));
        wait_until_on(&server);
        ip("link delete kube-ipvs0");

        // Without `reload`, only new replicas are sure to run an edit. Our own reload does not forget that.
        world.edit(&corefile("").replace(RELOAD, ""));
        wait_until_off(&server, "without `reload`");
        world.edit(&corefile(""));
        let shipped = std::fs::read_to_string(server.site.files.path("Corefile")).unwrap();
        server.site.write_corefile(&shipped.replace("errors", "errors\nloadbalance"));
        assert_eq!(server.json(&["reload"])["changed"], true);
        wait_until_off(&server, "203.0.113.53:53 may still run");
        world.network.set_replicas(&[]);
        wait_until_off(&server, "no ready endpoint");
        world.network.set_replicas(&[53]);
        wait_until_on(&server);

        server.site.files.write("secret", "never shown");
        for (text, cause) in [
            (
                corefile(&format!("import {}", server.site.files.path("secret").display())),
                "only CoreDNS can read",
            ),
            ("word ".repeat(200_000), "more than 64 KiB"),
            (corefile("\"never closed").replace("log . \"asked {name}\"", ""), "never closed"),
            (corefile(&format!("\u{1b}[2J{}", "x".repeat(50_000))), "[2J"),
        ] {
            world.edit(&text);
            wait_until_off(&server, cause);
            for shown in [server.text(&["status"]), server.process.log()] {
                assert!(
                    shown.len() < 20_000
                        && !shown.contains('\u{1b}')
                        && !shown.contains("never shown"),
                    "{shown}"
                );
            }
        }
        world.cluster().call("DELETE", CONFIG_MAP, &Value::Null);
        wait_until_off(&server, "there is no ConfigMap kube-system/coredns");
    });
}
