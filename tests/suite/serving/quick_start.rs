//! The README's first command, with real dig and a real upstream.

use std::fs;

use testbed::namespace::{cover, isolated};
use testbed::peers::Peer;
use testbed::process::{command, run};

use super::API;

fn dig(arguments: &[&str]) -> Vec<String> {
    let output = run(command("dig")
        .args(["@127.0.0.1", "-p", "1053", "+short", "+tries=1"])
        .args(arguments));
    let mut lines: Vec<_> = output.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

#[test]
#[ignore = "needs dig nsd setpriv namespaces"]
fn the_readme_command_serves_the_example_and_forwards_the_rest() {
    isolated(|| {
        let readme = include_str!("../../../README.md");
        let arguments = readme
            .lines()
            .find_map(|line| line.strip_prefix("cargo run -- "))
            .expect("a command in the README");
        let _upstream = Peer::nsd_at(([127, 0, 0, 53], 53).into(), "www A 192.0.2.80");
        cover("/etc/resolv.conf", "nameserver 127.0.0.53\n");

        let mut site = crate::site();
        site.dns = ([127, 0, 0, 1], 1053).into();
        let example = include_str!("../../../deploy/example.hosts");
        let hosts = site.files.write("deploy/example.hosts", example);
        let mut unprivileged = command("setpriv");
        unprivileged
            .current_dir(site.files.root())
            .args(["--bounding-set=-all", "--inh-caps=-all"])
            .arg(&site.binary);
        let server = site.start_with(
            unprivileged.args(arguments.split(' ')).args(["--control", "control.sock"]),
        );
        server.process.wait_for_log(
            "serves on 127.0.0.1:1053: k8s.local, api.internal.*, kops-controller.internal.* from hosts deploy/example.hosts; \
             the rest to /etc/resolv.conf (127.0.0.53:53)",
        );

        for transport in ["+notcp", "+tcp"] {
            assert_eq!(dig(&[transport, API]), ["192.0.2.5", "192.0.2.6"]);
            assert_eq!(dig(&[transport, API, "AAAA"]), ["2001:db8::5"]);
            assert_eq!(dig(&[transport, "www.example.test"]), ["192.0.2.80"]);
        }
        fs::write(hosts, example.replace("192.0.2.6", "192.0.2.7")).unwrap();
        server.wait_for_addresses(API, &["192.0.2.5", "192.0.2.7"]);
        assert_eq!(dig(&[API]), ["192.0.2.5", "192.0.2.7"]);
    });
}
