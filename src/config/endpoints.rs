//! The `endpoints` directive.

use std::path::PathBuf;

use super::syntax::Node;
use super::{Problem, Problems, Scope, Zones};
use crate::wire::Name;

const OPTIONS: &[&str] =
    &["cluster", "apiserver", "service", "namespaces", "kubeconfig", "state", "ttl", "fallthrough"];

#[derive(Debug, Clone, PartialEq)]
pub struct Endpoints {
    pub watch: ClusterWatch,
    pub scope: Scope,
}

/// What to watch. Blocks with equal settings share one watch, and a reload keeps it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterWatch {
    /// Learnt from the API server's OIDC issuer when absent.
    pub cluster: Option<Name>,
    /// Names for the `default/kubernetes` slice. Empty means `api.internal.<cluster>`.
    pub apiserver: Vec<Name>,
    pub services: Vec<ServiceNames>,
    /// Where the kOps label is trusted.
    pub namespaces: Vec<String>,
    /// When absent: in-cluster, else `$KUBECONFIG`, else `~/.kube/config`.
    pub kubeconfig: Option<Kubeconfig>,
    pub state: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServiceNames {
    pub namespace: String,
    pub service: String,
    pub names: Vec<Name>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Kubeconfig {
    pub path: PathBuf,
    pub context: Option<String>,
}

impl Endpoints {
    pub(super) fn parse(
        node: &Node,
        block_zones: &Zones,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let mut scope = Scope::parse(node, &node.arguments(), block_zones, 30, problems);
        let mut watch = ClusterWatch {
            cluster: None,
            apiserver: Vec::new(),
            services: Vec::new(),
            namespaces: Vec::new(),
            kubeconfig: None,
            state: None,
        };
        node.each_option(problems, |option| {
            match option.name() {
                "ttl" => scope.set_ttl(option)?,
                "fallthrough" => scope.add_fallthrough(option)?,
                "cluster" => watch.cluster = Some(cluster_name(option)?),
                "apiserver" => watch
                    .apiserver
                    .extend(option.values(&option.at_least_one("NAME...")?, "a name")?),
                "service" => watch.services.push(ServiceNames::parse(option)?),
                "namespaces" => {
                    for namespace in option.at_least_one("NAMESPACE...")? {
                        watch.namespaces.push(object_name(option, namespace)?);
                    }
                }
                "kubeconfig" => {
                    let (path, context) = match option.arguments()[..] {
                        [path] => (path, None),
                        [path, context] => (path, Some(context.to_owned())),
                        _ => return Err(option.usage("FILE [CONTEXT]")),
                    };
                    watch.kubeconfig = Some(Kubeconfig { path: path.into(), context });
                }
                "state" => watch.state = Some(option.single("FILE")?.into()),
                _ => return Err(node.unknown_option(option, OPTIONS)),
            }
            Ok(())
        });
        if watch.namespaces.is_empty() {
            watch.namespaces.push("kube-system".into());
        }
        Ok(Self { watch, scope })
    }
}

impl ServiceNames {
    fn parse(option: &Node) -> Result<Self, Problem> {
        let usage = || option.usage("NAMESPACE/NAME NAME...");
        let arguments = option.arguments();
        let (target, names) =
            arguments.split_first().filter(|(_, names)| !names.is_empty()).ok_or_else(usage)?;
        let (namespace, service) = target.split_once('/').ok_or_else(usage)?;
        Ok(Self {
            namespace: object_name(option, namespace)?,
            service: object_name(option, service)?,
            names: option.values(names, "a name")?,
        })
    }
}

fn cluster_name(option: &Node) -> Result<Name, Problem> {
    let text = option.single("NAME")?;
    let name = option.domain(text)?;
    if name.view().is_root() || name.view().is_wildcard() {
        return Err(
            option.error(format!("`{text}` is not a cluster's name, such as demo.k8s.local"))
        );
    }
    Ok(name)
}

/// These go into URLs and label selectors, so they must be what Kubernetes allows (an RFC 1123 label).
fn object_name(option: &Node, text: &str) -> Result<String, Problem> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if (1..=63).contains(&text.len())
        && text.chars().all(is_allowed)
        && text.trim_matches('-') == text
    {
        return Ok(text.to_owned());
    }
    Err(option.error(format!(
        "`{text}` is not a Kubernetes name: up to 63 lower-case letters, digits and inner hyphens"
    )))
}
