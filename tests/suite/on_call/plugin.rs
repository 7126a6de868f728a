//! The kubectl plugin in several shells, with more nodes and faults than real kubelets give. `node::` runs it on those.

use std::os::unix::fs::symlink;

use serde_json::json;
use testbed::process::{command, find_program};

use super::*;

const PLUGIN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/kubectl-sidecar_dns");
const SHELLS: [&str; 3] = ["dash", "busybox sh", "bash --posix"];

struct Cluster<'a> {
    server: &'a Sidecar,
    shell: &'a str,
}

struct Outcome {
    code: i32,
    out: String,
    errors: String,
}

impl Cluster<'_> {
    /// Each is `POD NODE KIND STATE`.
    fn set_servers<T: AsRef<str>>(&self, servers: impl IntoIterator<Item = T>) {
        let lines = servers.into_iter().map(|it| format!("dns {}\n", it.as_ref()));
        self.server.site.files.write("servers", String::from_iter(lines));
    }

    fn plugin(&self, arguments: &[&str]) -> Command {
        let (files, mut shell) = (&self.server.site.files, self.shell.split(' '));
        files.write("calls", "");
        let mut plugin = command(shell.next().unwrap());
        let path = format!("{}:{}", files.path("bin").display(), std::env::var("PATH").unwrap());
        plugin.args(shell).arg(PLUGIN).args(arguments).current_dir(files.root());
        plugin.env("PATH", path).env("BINARY", &self.server.site.binary);
        plugin.env("TMPDIR", files.path("tmp"));
        plugin
    }

    /// The arguments are split at `|` if there is one, and otherwise at spaces.
    #[track_caller]
    fn run(&self, line: &str, code: i32) -> Outcome {
        let arguments = Vec::from_iter(line.split(if line.contains('|') { '|' } else { ' ' }));
        let output = self.plugin(&arguments).output().unwrap();
        let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        let outcome = Outcome { code: output.status.code().unwrap(), out, errors };
        let all = format!("{}: {line:?}\n{}{}", self.shell, outcome.out, outcome.errors);
        assert!(outcome.code == code && !all.contains('\x1b'), "{} from {all}", outcome.code);
        assert_eq!(self.server.site.files.path("tmp").read_dir().unwrap().count(), 1, "{all}");
        outcome
    }

    fn calls(&self) -> String {
        std::fs::read_to_string(self.server.site.files.path("calls")).unwrap()
    }
}

fn in_each_shell(test: impl Fn(&Cluster<'_>)) {
    let (server, _upstream) = start();
    let files = &server.site.files;
    ["bin/.keep", "tmp/.keep"].iter().for_each(|it| drop(files.write(it, "")));
    let kubectl = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/on_call/kubectl");
    symlink(kubectl, files.path("bin/kubectl")).unwrap();
    // These have the fewest extensions.
    for tool in ["awk", "sed", "tr", "grep", "head", "tail", "mktemp"] {
        symlink(find_program("busybox").unwrap(), files.path("bin").join(tool)).unwrap();
    }
    SHELLS.iter().for_each(|shell| test(&Cluster { server: &server, shell }));
}

#[test]
#[ignore = "needs dash busybox"]
fn a_node_that_fails_or_hangs_is_named_and_the_others_are_shown() {
    in_each_shell(|cluster| {
        let nodes = (1..=7).map(|it| format!("pod-{it} node-{it} node ready"));
        cluster.set_servers(nodes.clone().chain(["stub node-1 stub ready".into()]));
        let status = cluster.run("status --parallel 3", 0).out;
        assert!(status.ends_with("8 servers: 8 ready, 0 with trouble\n"), "{status}");
        let flushed = cluster.run("flush", 0).out;
        assert_eq!(flushed.matches("): cache entries removed: ").count(), 7, "{flushed}");

        cluster.set_servers(nodes.take(2).chain(["lost far node ready".into()]));
        let Outcome { out, errors, .. } = cluster.run("top --for 0.1", 1);
        assert!(out.starts_with("no queries") && errors.contains("far (lost)"), "{out}{errors}");
        assert!(cluster.run("flush", 1).errors.contains("far (lost): no route"));
        let status: Value = cluster.run("status --json", 1).out.parse().unwrap();
        assert_eq!(json!([status[0]["status"]["ready"], status[2]["node"]]), json!([true, "far"]));

        cluster.set_servers(["hung stuck node ready"]);
        let errors = cluster.run("status --timeout 0", 1).errors;
        assert!(errors.contains("stuck (hung): no reply in time"), "{errors}");
    });
}

#[test]
#[ignore = "needs dash busybox"]
fn in_an_upgrade_both_of_a_node_s_servers_are_asked_and_the_one_that_goes_may_fail() {
    in_each_shell(|cluster| {
        cluster.set_servers(["old a node ready", "new a node ready", "other b node ready"]);
        let text = cluster.run("explain api.k8s.local --node a", 0).out;
        assert!(text.contains("== a (old)") && text.contains("== a (new)"), "{text}");
        assert_eq!(text.matches("IN A 192.0.2.5").count(), 2, "{text}");

        let mut tail = Process::spawn(&mut cluster.plugin(&["tail", "--node=a"]));
        wait_until("both to watch", || watchers(cluster.server) == 2);
        cluster.server.ask("seen.example", RecordType::A);
        wait_until("a line from each", || tail.log().matches("seen.example").count() == 2);
        assert_eq!(tail.log().matches("TIME ").count(), 1, "{}", tail.log());
        tail.signal(testbed::process::Signal::TERM);
        tail.wait_for_exit();
        wait_until("both to end with the plugin", || watchers(cluster.server) == 0);

        cluster.set_servers(["lost a node ending", "new a node ready"]);
        ["flush --node a", "status"].iter().for_each(|line| drop(cluster.run(line, 0)));
        cluster.set_servers(["old a node ready", "lost a node waiting", "lost2 - node waiting"]);
        cluster.run("top --for 0.1", 0);
        assert!(cluster.run("status", 1).out.contains("3 servers: 1 ready"));
    });
}

#[test]
#[ignore = "needs dash busybox"]
fn arguments_stay_text_and_mistakes_are_explained() {
    in_each_shell(|cluster| {
        cluster.set_servers(["one a node ready", "two b node ready"]);
        let odd = "$(touch made) `touch made` * 'a\"";
        cluster.run(&format!("explain|--context|{odd}|-ndns|--node|a|{odd}|--kubeconfig=a b"), 0);
        let flags = format!("[--context={odd}][--kubeconfig=a b]");
        for call in [
            format!("{flags}[get][pods][--namespace=dns]"),
            format!("{flags}[exec][--stdin=false][--namespace][dns][one]"),
            format!("[/sidecar-dns][explain][{odd}]"),
        ] {
            assert!(cluster.calls().contains(&call), "no {call} in {}", cluster.calls());
        }
        assert!(!cluster.server.site.files.path("made").exists());

        let pod = |text| drop(cluster.server.site.files.write("pod", text));
        pod(r#"b||Running|192.0.2.7 2001:db8::7|None|{"searches":["k8s.local"]}"#);
        let lookup: Value =
            cluster.run("explain api --pod shop/web --json", 0).out.parse().unwrap();
        assert_eq!(lookup["addresses"], json!(["192.0.2.7", "2001:db8::7"]));
        assert_eq!(lookup["steps"][0]["answer"], json!(["api.k8s.local. 3600 IN A 192.0.2.5"]));
        assert!(cluster.calls().contains("[two]") && !cluster.calls().contains("[one]"));

        for (state, line, code, cause) in [
            ("", "tail", 2, "there are 2 nodes"),
            ("", "top --wrong", 2, "unexpected argument '--wrong'"),
            ("", "restart\x1b", 2, "is not a command"),
            ("", "top --pod web", 2, "NAMESPACE/NAME"),
            ("", "top --pod shop/--all", 2, "NAMESPACE/NAME"),
            ("", "top --node", 2, "--node needs a value"),
            ("", "top --node c", 1, "no pod on the node c"),
            ("", "top --stub", 1, "the stub is not installed"),
            ("||Pending||ClusterFirst|", "top --pod shop/web", 1, "has no node yet"),
            ("a|true|Running|192.0.2.1|Default|", "flush --pod shop/web", 1, "use --node a"),
            ("a||Failed|192.0.2.7|Default|", "flush --pod shop/web", 1, "has ended"),
        ] {
            pod(state);
            let errors = cluster.run(line, code).errors;
            assert!(errors.contains(cause) && errors.lines().count() == 1, "{line}: {errors}");
        }
    });
}
