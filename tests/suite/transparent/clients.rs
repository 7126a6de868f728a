//! The resolvers that pods really have.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;

use testbed::http;
use testbed::namespace::{cover, isolated};
use testbed::node::network::{dns_address, ip};
use testbed::node::pod::Pod;
use testbed::pods::*;
use testbed::process::{Process, command, run};
use testbed::scratch::Scratch;
use testbed::wait::wait_until;

use crate::sidecar;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Client {
    Glibc,
    GlibcWithEdns,
    Musl,
    Go,
    CAres,
    Java,
    Nginx,
    Dig,
}

const CLIENTS: [Client; 8] = {
    use Client::*;
    [Glibc, GlibcWithEdns, Musl, Go, CAres, Java, Nginx, Dig]
};

/// The clients' programs. Each lookup starts a new process, so no client has a cache of its own.
struct Programs(Scratch);

impl Programs {
    fn build() -> Self {
        let (files, sources) = (
            Scratch::default(),
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/serving/resolvers"),
        );
        let build = |compiler, arguments: &[&str], output: &Path, source| {
            let mut compiler = command(compiler);
            compiler.current_dir(&sources).env("CGO_ENABLED", "0").env("GOTOOLCHAIN", "local");
            compiler.env("GOCACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("go"));
            run(compiler.args(arguments).arg(output).arg(source));
        };
        build("musl-gcc", &["-static", "-o"], &files.path("musl"), "lookup.c");
        build("go", &["build", "-o"], &files.path("go"), "lookup.go");
        build("javac", &["-Xlint:all", "-Werror", "-d"], files.root(), "Lookup.java");
        cover("/etc/nsswitch.conf", "hosts: dns\n");
        Self(files)
    }

    /// What the client prints, which has at least one of the name's addresses.
    fn resolve(&self, client: Client, pod: &Pod, name: &str) -> String {
        let (program, arguments): (_, &[&str]) = match client {
            Client::Glibc => ("getent", &["ahosts"]),
            Client::GlibcWithEdns => ("env", &["RES_OPTIONS=edns0", "getent", "ahosts"]),
            Client::Musl => ("env", &["./musl"]),
            Client::Go => ("env", &["./go"]),
            Client::CAres => ("ahost", &["-t", "u"]),
            Client::Java => ("java", &["-XX:TieredStopAtLevel=1", "-cp", ".", "Lookup"]),
            Client::Dig => ("dig", &["+search", "+short", "+tries=1", "-q"]),
            Client::Nginx => return self.proxy_to(pod, name),
        };
        run(pod.command(program).current_dir(self.0.root()).args(arguments).arg(name))
    }

    /// nginx fails to connect, and says to which addresses. It has no search list.
    fn proxy_to(&self, pod: &Pod, name: &str) -> String {
        let resolv_conf = std::fs::read_to_string("/etc/resolv.conf").unwrap();
        let server = dns_address(resolv_conf.split_whitespace().nth(1).unwrap());
        let front: SocketAddr = "127.0.0.1:80".parse().unwrap();
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|it| format!("{it}_temp_path .;"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
            http {{ access_log off; {temporary} resolver {server};
                server {{ listen {front};
                    location / {{ proxy_pass http://$args:1; proxy_next_upstream off; error_page 502 = @failed; }}
                    location @failed {{ return 200 $upstream_addr; }} }} }}"
        );
        let config = self.0.write("nginx.conf", config);
        let nginx = Process::spawn(
            pod.command("nginx")
                .args(["-e", "stderr", "-p"])
                .arg(self.0.root())
                .arg("-c")
                .arg(config),
        );
        let addresses = pod.run(|| {
            wait_until("nginx", || TcpStream::connect(front).is_ok());
            http::get(front, &format!("/?{name}")).body
        });
        assert!(!nginx.log().contains("DNS response"), "{}", nginx.log());
        addresses
    }
}

fn prepare(blocks: &str) -> (Node, Programs) {
    let (programs, node) = (Programs::build(), Node::start(sidecar().blocks(blocks)));
    ip("-netns veth0 link set lo up");
    nft("add rule inet policies pods tcp dport 1 reject with tcp reset");
    (node, programs)
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter getent musl-gcc go ahost java javac nginx dig"]
fn each_client_gets_our_names_and_its_repeats_from_the_kernel() {
    isolated(|| {
        let (node, programs) = prepare(DEFAULT);
        let small = [(API, "192.0.2.5"), ("ns", "192.0.2.100")];
        let large = [(ALIAS, "192.0.2."), (SEVENTY, "192.0.2.")];
        for (server, pod, names) in
            [(V4, POD, [small, large].concat()), (V6, "[2001:db8:1::2]", small.into())]
        {
            cover(
                "/etc/resolv.conf",
                &format!(
                    "nameserver {server}\nsearch none.cluster.local cluster.local\noptions ndots:2 attempts:1\n"
                ),
            );
            for (client, &(name, address)) in
                CLIENTS.into_iter().flat_map(|client| names.iter().map(move |it| (client, it)))
            {
                let name =
                    if (client, name) == (Client::Nginx, "ns") { "ns.cluster.local" } else { name };
                // The first lookup makes the entries. The others allow for one that happens to end.
                let is_repeated = (0..4).any(|_| {
                    let before = (node.kernel_replies(), node.dns.queries_from(pod, "udp"));
                    let output = programs.resolve(client, &node.pod, name);
                    assert!(output.contains(address), "{client:?} got {output:?} for {name}");
                    node.kernel_replies() > before.0
                        && node.dns.queries_from(pod, "udp") == before.1
                });
                assert!(is_repeated, "{client:?}'s repeats of {name} reach CoreDNS at {server}");
            }
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter getent musl-gcc go ahost java javac nginx dig"]
fn each_client_resolves_a_new_outside_name_past_the_kernel_s_denials() {
    isolated(|| {
        let shortcut =
            format!("cluster.local {{\nimport common\nsearch_shortcut\nforward . {V4}\n}}");
        let (node, programs) = prepare(&format!("{shortcut}\n{DEFAULT}"));
        let search = ["shop.svc.cluster.local", "svc.cluster.local", "cluster.local"];
        let mut count = 0;
        for server in [V4, V6] {
            cover(
                "/etc/resolv.conf",
                &format!(
                    "nameserver {server}\nsearch {}\noptions ndots:5 attempts:1\n",
                    search.join(" ")
                ),
            );
            for client in CLIENTS {
                // The first lookups show the server which parents to ask for.
                wait_until(&format!("{client:?}'s search list to end in the kernel"), || {
                    count += 1;
                    let (mut name, before) =
                        (format!("new{count}.example.com"), node.kernel_replies());
                    if client == Client::Nginx {
                        // It is given the whole name, and must take the denial for one.
                        name += ".svc.cluster.local";
                        assert_eq!(programs.resolve(client, &node.pod, &name), "");
                    } else {
                        let output = programs.resolve(client, &node.pod, &name);
                        assert!(output.contains("192.0.2.85"), "{client:?} got {output:?}");
                    }
                    let denied = if client == Client::Nginx { 1 } else { search.len() as u64 };
                    let passed = format!("new{count}.example.com.");
                    node.kernel_replies() >= before + denied
                        && search
                            .iter()
                            .all(|it| node.dns.askers(&format!("{passed}{it}")).is_empty())
                });
            }
        }
    });
}
