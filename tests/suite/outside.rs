//! The commands in docs/kubernetes.md, run as they stand.

use testbed::cluster::{Cluster, Options};
use testbed::namespace::isolated;
use testbed::node::controller_manager;
use testbed::process::{command, run};
use testbed::wait::wait_until;

use crate::site;

const GUIDE: &str = include_str!("../../docs/kubernetes.md");

/// The first block of shell under a heading.
fn commands(heading: &str) -> &'static str {
    let section = GUIDE.split_once(&format!("# {heading}\n")).expect("the heading").1;
    let block = section.split_once("```sh\n").expect("a block").1;
    block.split_once("```").expect("its end").0
}

#[test]
#[ignore = "needs namespaces etcd kube-apiserver kube-controller-manager kubectl"]
fn either_kind_of_token_lets_the_server_watch() {
    isolated(|| {
        let cluster = Cluster::start(Options::default());
        let _fills_in_secrets = controller_manager(&cluster);
        for token in ["A token that expires", "A token that lasts"] {
            let site = site();
            let deploy = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
            run(command("cp").args(["-r", deploy]).arg(site.files.root()));
            let script = ["The account", token, "The kubeconfig"].map(commands).concat();
            run(command("timeout")
                .args(["120", "sh", "-ec", &script])
                .current_dir(site.files.root())
                .env("KUBECONFIG", cluster.admin_kubeconfig())
                .env("KUBECACHEDIR", site.files.path("cache")));

            let server = site.start_block("endpoints {\nkubeconfig sidecar-dns.kubeconfig\n}");
            server.wait_for_addresses(&cluster.host(), &[&cluster.options.address.to_string()]);
            wait_until("the server to be ready", || server.control(&["status"]).status.success());
        }
    });
}
