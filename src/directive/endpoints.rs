//! `endpoints`: answers from Kubernetes EndpointSlices.

use super::{BlockSettings, Directive, Startup, sources};
use crate::cluster;
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::source::{Binding, ClusterWatch, ServiceNames};
use crate::wire::Name;
use crate::zone::Scope;

const OPTIONS: &[&str] =
    &["cluster", "apiserver", "service", "namespaces", "kubeconfig", "state", "ttl", "fallthrough"];

#[derive(Debug, Clone, PartialEq)]
pub struct Endpoints {
    pub watch: ClusterWatch,
    scope: Scope,
}

impl Directive for Endpoints {
    const NAME: &'static str = "endpoints";
    const ANSWERS: bool = true;

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let mut scope = sources::parse_scope(node, &node.arguments(), block, 30, problems);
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
                "ttl" => scope.ttl = sources::parse_ttl(option)?,
                "fallthrough" => scope.fallthrough = Zones::of_option(option)?,
                "cluster" => watch.cluster = Some(cluster_name(option)?),
                "apiserver" => watch
                    .apiserver
                    .extend(option.values(&option.at_least_one("NAME...")?, "a name")?),
                "service" => watch.services.push(service_names(option)?),
                "namespaces" => {
                    for namespace in option.at_least_one("NAMESPACE...")? {
                        watch.namespaces.push(object_name(option, namespace)?);
                    }
                }
                "kubeconfig" => watch.kubeconfig = Some(sources::parse_kubeconfig(option, block)?),
                "state" => watch.state = Some(block.root.join(option.single("FILE")?)),
                _ => return Err(node.unknown_option(option, OPTIONS)),
            }
            Ok(())
        });
        if watch.namespaces.is_empty() {
            watch.namespaces.push("kube-system".into());
        }
        block.owned_zones.push(node.locate(sources::owned_zones(&scope)));
        Ok(Self { watch, scope })
    }

    fn validate(all: &[Located<Self>], block: &BlockSettings, problems: &mut Problems) {
        let Located { value: Self { watch, scope }, at } = &all[0];
        sources::validate(scope, at, block, problems);
        for name in watch.services.iter().flat_map(|it| &it.names).chain(&watch.apiserver) {
            sources::warn_if_unserved(name, scope, at, problems);
        }
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let Self { watch, scope } = &all[0].value;
        startup.bindings.push(Binding::for_cluster(watch, scope.clone(), startup.pool));
        Ok(())
    }
}

fn service_names(option: &Node) -> Result<ServiceNames, Problem> {
    let usage = || option.usage("NAMESPACE/NAME NAME...");
    let arguments = option.arguments();
    let (target, names) =
        arguments.split_first().filter(|(_, names)| !names.is_empty()).ok_or_else(usage)?;
    let (namespace, service) = target.split_once('/').ok_or_else(usage)?;
    Ok(ServiceNames {
        namespace: object_name(option, namespace)?,
        service: object_name(option, service)?,
        names: option.values(names, "a name")?,
    })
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

fn object_name(option: &Node, text: &str) -> Result<String, Problem> {
    cluster::object_name(text).map_err(|error| option.error(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Kubeconfig;
    use crate::corefile::Zones;
    use crate::testing::*;

    #[test]
    fn options() {
        let pick = parsed::<Endpoints>;
        let Endpoints { watch, scope } = pick("endpoints");
        assert_eq!((scope.ttl, watch.namespaces), (30, vec!["kube-system".to_owned()]));
        #[rustfmt::skip]
    check_options("endpoints", pick, &[
            ("cluster {$ZONE}", |it| it.watch.cluster = Some(name("demo.k8s.local"))),
            ("apiserver a b", |it| it.watch.apiserver = vec![name("a"), name("b")]),
            ("service n/s a", |it| it.watch.services = vec![ServiceNames { namespace: "n".into(), service: "s".into(), names: vec![name("a")] }]),
            ("namespaces a\nnamespaces b", |it| it.watch.namespaces = vec!["a".into(), "b".into()]),
            ("kubeconfig f", |it| it.watch.kubeconfig = Some(Kubeconfig { path: "f".into(), context: None })),
            ("kubeconfig f c", |it| it.watch.kubeconfig = Some(Kubeconfig { path: "f".into(), context: Some("c".into()) })),
            ("state f", |it| it.watch.state = Some("f".into())),
            ("ttl 5", |it| it.scope.ttl = 5),
            ("fallthrough", |it| it.scope.fallthrough = Zones::everything()),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[("endpoints *.*", "not a prefix pattern such as api.internal.*")]);
        assert_option_errors(
            "endpoints",
            &[
                ("clutser a", "did you mean `cluster`?"),
                ("cluster .", "is not a cluster's name"),
                ("apiserver a..b", "`a..b` is not a name"),
                ("service s a", "is written `service NAMESPACE/NAME NAME...`"),
                ("service n/s", "is written"),
                ("service n/s,x a", "`s,x` is not a Kubernetes name"),
                ("namespaces Default", "is not a Kubernetes name"),
                ("kubeconfig", "is written `kubeconfig FILE [CONTEXT]`"),
                ("state a b", "is written `state FILE`"),
                ("cluster {$UNSET}", "the variable $UNSET is empty or not set"),
            ],
        );
    }
}
