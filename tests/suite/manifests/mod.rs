//! The kustomizations and the chart, without a kubelet.

mod chart;
mod equality;
mod kops;
mod overlays;
mod platforms;
mod rollout;
mod sidecar;

use std::fs;
use std::process::Command;

use serde_json::Value;
use testbed::cluster::Cluster;
use testbed::process::{command, run};
use testbed::scratch::Scratch;

/// A folder with a copy of `deploy/`, to edit and apply as an operator would.
pub struct Checkout {
    pub files: Scratch,
}

impl Checkout {
    pub fn new() -> Self {
        let files = Scratch::default();
        let deploy = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
        run(command("cp").args(["-r", deploy]).arg(files.root()));
        Self { files }
    }

    /// Changes a file under `deploy/`, and gives its former text.
    pub fn edit(&self, name: &str, change: impl FnOnce(String) -> String) -> String {
        let name = format!("deploy/{name}");
        let former = fs::read_to_string(self.files.path(&name)).expect("read a manifest");
        self.files.write(&name, change(former.clone()));
        former
    }

    /// `key` is the start of its line in the settings, such as `CLUSTER_NAME=`.
    pub fn set(&self, key: &str, value: &str) {
        self.edit("settings/kustomization.yaml", |text| {
            let mut lines = text.lines();
            let line = lines.find(|line| line.trim_start_matches([' ', '-']).starts_with(key));
            let line = line.unwrap_or_else(|| panic!("no setting {key}"));
            let indent = line.split_once(key).unwrap().0;
            text.replace(&format!("{line}\n"), &format!("{indent}{key}{value}\n"))
        });
    }

    /// Runs a command in the folder, with more arguments that hold no spaces.
    #[track_caller]
    pub fn run(&self, mut command: Command, arguments: &str) -> String {
        run(command.current_dir(self.files.root()).args(arguments.split_whitespace()))
    }

    /// It keeps its files in the folder, and knows no cluster.
    pub fn helm(&self) -> Command {
        let mut helm = command("helm");
        for variable in ["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME", "KUBECONFIG"] {
            helm.env(variable, self.files.path(variable));
        }
        helm.current_dir(self.files.root());
        helm
    }

    /// `deploy/sidecar/manage`, as the cluster's administrator.
    pub fn manage_sidecar(&self, cluster: &Cluster) -> Command {
        let mut manage = Command::new(self.files.path("deploy/sidecar/manage"));
        manage.env("KUBECONFIG", cluster.admin_kubeconfig());
        manage.env("KUBECACHEDIR", cluster.files.path("kubectl-cache"));
        manage
    }

    #[track_caller]
    fn kustomize(&self, folder: &str) -> Vec<Value> {
        let mut kubectl = command("kubectl");
        kubectl.env("KUBECONFIG", self.files.path("KUBECONFIG"));
        objects(&self.run(kubectl, &format!("kustomize {folder}")))
    }

    /// `values` is as for `--set`.
    #[track_caller]
    fn template(&self, values: &str) -> Vec<Value> {
        let release = "sidecar-dns deploy/chart -n kube-system --skip-tests --set image.repository=sidecar-dns";
        objects(&self.run(self.helm(), &format!("template {release} --set {values}")))
    }
}

fn objects(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap_or_else(|error| panic!("{error} in {yaml}"))
}

#[track_caller]
fn find<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind).unwrap_or_else(|| panic!("no {kind}"))
}

/// The block of YAML on a page of the manual that holds `text`.
#[track_caller]
fn example(page: &str, text: &str) -> String {
    let page = crate::docs::page(page);
    let mut blocks = page.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next());
    blocks.find(|block| block.contains(text)).expect("an example").to_owned()
}
