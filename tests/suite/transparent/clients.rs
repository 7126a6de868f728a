//! The resolvers that pods really have.

use std::process::Command;

use testbed::namespace::{cover, isolated};
use testbed::process::{command, run};
use testbed::wait::wait_until;

use super::fixture::*;

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter getent musl-gcc kubectl dig"]
fn glibc_musl_go_and_dig_get_our_names_and_their_repeats_from_the_kernel() {
    isolated(|| {
        let node = Node::start(DEFAULT);
        let source = node.cluster.file("resolve.c", include_str!("resolve.c"));
        let musl = source.with_extension("");
        run(command("musl-gcc").arg("-static").arg(&source).arg("-o").arg(&musl));
        let pod = &node.cluster.pod;
        let with = |mut command: Command, arguments: &[&str]| {
            let output = command.args(arguments).env("GODEBUG", "netdns=go").output().unwrap();
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
        };
        type Resolver<'a> = &'a dyn Fn(&str) -> String;
        let clients: [(&str, Resolver<'_>); 4] = [
            ("glibc", &|name| with(pod.command("getent"), &["ahosts", name])),
            ("musl", &|name| with(pod.command("env"), &[musl.to_str().unwrap(), name])),
            // Its error names the address that it could not reach.
            ("Go", &|name| {
                with(
                    pod.command("kubectl"),
                    &[
                        "--kubeconfig=/dev/null",
                        "get",
                        "--raw=/",
                        "--server",
                        &format!("http://{name}:1"),
                    ],
                )
            }),
            ("dig", &|name| with(pod.command("dig"), &["+search", "+tries=1", "-q", name])),
        ];
        nft("add rule inet policies pods tcp dport 1 reject with icmpx host-unreachable");
        cover("/etc/nsswitch.conf", "hosts: dns\n");
        for server in [V4, V6] {
            cover(
                "/etc/resolv.conf",
                &format!(
                    "nameserver {server}\nsearch none.cluster.local cluster.local\noptions ndots:2 attempts:1\n"
                ),
            );
            for (client, resolve) in clients {
                for (name, address) in [(API, "192.0.2.5"), ("ns", "192.0.2.100")] {
                    wait_until(&format!("{client} to get {name} from the kernel alone"), || {
                        let asked = || {
                            node.cluster.askers("ns.cluster.local").len()
                                + node.cluster.askers("ns.none.cluster.local").len()
                        };
                        let (before, output) = ((node.kernel_replies(), asked()), resolve(name));
                        assert!(
                            output.contains(address) && !output.contains("(bad)"),
                            "{client}: {output}"
                        );
                        node.kernel_replies() > before.0 && asked() == before.1
                    });
                }
            }
        }
    });
}
