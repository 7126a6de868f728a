//! gVisor has a network stack of its own. It removes the addresses of the pod's interface, and reads the interface by
//! a packet socket, which gets each packet before the program could drop it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use testbed::namespace::isolated;
use testbed::node::network::ip;
use testbed::node::pod::Pod;
use testbed::pods::*;
use testbed::process::{command, find_program, run};
use testbed::scratch::Scratch;
use testbed::scripted::Scripted;
use testbed::vm::{self, Kernel};
use testbed::wait::{wait_for, wait_until};

use crate::sidecar;

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn an_interface_has_the_program_only_while_it_has_an_address() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        let is_attached = || status(&node.server)["interfaces"].to_string().contains("veth0");
        // The link-local address stays.
        ip("-netns veth0 address flush dev eth0 scope global");
        wait_until("the program to leave", || !is_attached());
        assert_eq!(status(&node.server)["pods"], 1);

        ip("-netns veth0 address add 203.0.113.2 peer 203.0.113.1 dev eth0");
        ip("-netns veth0 route add default via 203.0.113.1");
        wait_until("the program to return", is_attached);
        ask_kernel(&node.server, &node.client(), &query("kept.test"));
    });
}

/// From Linux 6.11 on, Debian's `runsc` takes any network namespace for the machine's own, and refuses to start.
#[test]
#[ignore = "needs namespaces clang nft nsenter busybox runsc linux-6.1"]
fn a_sandbox_does_just_as_its_twin_without_us() {
    vm::run(Kernel::V6_1, || {
        // The pod has the program before its sandbox starts, as it would with TCX.
        let node = Node::scripted(sidecar());

        let [served, twin] = [("served", &node.pod), ("twin", &node.twin)]
            .map(|(name, pod)| Sandbox::start(name, pod).look_up(&node.dns, &dns_pod()));
        assert_eq!(twin, Tally { answers: 5, queries: 5, icmp_errors: 0 });
        assert_eq!(served, twin);
        assert!(!status(&node.server)["interfaces"].to_string().contains("veth0"));
    });
}

#[derive(Debug, PartialEq)]
struct Tally {
    answers: usize,
    /// These two are as the cluster's DNS counts them.
    queries: usize,
    icmp_errors: u64,
}

/// A shell in gVisor.
struct Sandbox {
    name: &'static str,
    runsc: Child,
    output: BufReader<ChildStdout>,
    _bundle: Scratch,
}

impl Sandbox {
    fn start(name: &'static str, pod: &Pod) -> Self {
        // runsc cannot remove an address that has a peer.
        let address = client(pod, V4).local_addr().unwrap().ip();
        pod.run(|| {
            ip("-4 address flush dev eth0");
            ip(&format!("address add {address}/24 dev eth0"));
            ip("route add default via 203.0.113.1");
        });
        let bundle = Scratch::default();
        std::fs::copy(find_program("busybox").unwrap(), bundle.write("root/busybox", "")).unwrap();
        let namespaces = json!([{ "type": "network", "path": pod.namespace() }]);
        let spec = json!({
            "ociVersion": "1.0.0",
            "root": { "path": "root" },
            "process": { "args": ["/busybox", "sh"], "cwd": "/" },
            "linux": { "namespaces": namespaces },
        });
        bundle.write("config.json", spec.to_string());
        let mut runsc = command("runsc");
        runsc.current_dir(bundle.root()).arg("--root").arg(bundle.path("state"));
        runsc.args(["--ignore-cgroups", "run", name]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut runsc = runsc.spawn().unwrap();
        let output = BufReader::new(runsc.stdout.take().unwrap());
        let mut sandbox = Self { name, runsc, output, _bundle: bundle };
        sandbox.begin("dmesg");
        assert!(sandbox.finish().contains("Starting gVisor"));
        assert!(!run(pod.command("ip").args(["address", "show", "eth0"])).contains("inet"));
        sandbox
    }

    /// Repeats one lookup, and then makes one whose reply is so late that we would retry it.
    fn look_up(mut self, dns: &Scripted, dns_pod: &Pod) -> Tally {
        let [kept, held, last] = ["kept", "held", "last"].map(|it| format!("{it}.{}.", self.name));
        let (errors, mut output) = (icmp_errors(dns_pod), String::new());
        for name in [&kept, &kept, &kept, &held, &last] {
            // It sends one query, however long the reply takes.
            self.begin(&format!("nslookup -type=a -retry=1 -timeout=60 {name} {V4}"));
            if name == &held {
                wait_for("the query", Duration::from_secs(60), || dns.received_for(name).pop());
                // A retry would leave after 0.4 s.
                sleep(Duration::from_secs(1));
                dns.received_for(name).iter().for_each(answer);
            }
            output += &self.finish();
        }
        // Waiting closes the shell's input, which ends it.
        assert!(self.runsc.wait().unwrap().success());
        Tally {
            answers: output.matches(OLD).count(),
            queries: [kept, held, last].iter().map(|it| dns.received_for(it).len()).sum(),
            icmp_errors: icmp_errors(dns_pod) - errors,
        }
    }

    fn begin(&mut self, applet: &str) {
        writeln!(self.runsc.stdin.as_ref().unwrap(), "/busybox {applet}; echo done").unwrap();
    }

    fn finish(&mut self) -> String {
        let lines = (&mut self.output).lines().map(Result::unwrap);
        Vec::from_iter(lines.take_while(|line| line != "done")).join("\n")
    }
}
