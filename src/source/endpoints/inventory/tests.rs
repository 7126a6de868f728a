use super::*;
use crate::source::ServiceNames;
use crate::source::endpoints::state;

const API: &str = "api.internal.demo.k8s.local";

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn settings() -> ClusterWatch {
    ClusterWatch {
        cluster: Some(name("demo.k8s.local")),
        apiserver: Vec::new(),
        services: Vec::new(),
        namespaces: vec!["kube-system".into()],
        kubeconfig: None,
        state: None,
    }
}

fn with_service(service: &str) -> ClusterWatch {
    let names = vec![name("named.example")];
    let named = ServiceNames { namespace: "default".into(), service: service.into(), names };
    ClusterWatch { services: vec![named], ..settings() }
}

fn apiserver(ready: &[&str]) -> Slice {
    Slice {
        namespace: "default".into(),
        name: "kubernetes".into(),
        service: Some("kubernetes".into()),
        port: Some(6443),
        ready: ready.iter().map(|address| address.parse().unwrap()).collect(),
        ..Slice::default()
    }
}

fn labelled(name: &str, label: &str, ready: &[&str]) -> Slice {
    let (namespace, label) = ("kube-system".into(), Some(label.into()));
    Slice { namespace, name: name.into(), label, service: None, ..apiserver(ready) }
}

impl Inventory {
    fn list(&mut self, namespace: &str, slices: &[Slice]) {
        let scope = self.scopes.keys().find(|scope| scope.namespace == namespace).unwrap().clone();
        self.apply(&scope, Change::Listed(slices.to_vec()));
    }

    fn addresses(&self, wanted: &str) -> Vec<String> {
        let records = self.snapshot().records;
        let found = records.iter().filter(|record| record.name == name(wanted).view());
        found.map(|record| record.address.to_string()).collect()
    }

    fn lines(&self) -> Vec<String> {
        let records = self.snapshot().records;
        let line =
            |Record { name, address, provenance }: Record| format!("{name} {address} {provenance}");
        records.iter().map(line).collect()
    }
}

fn restored(settings: &ClusterWatch) -> Inventory {
    let mut inventory = Inventory::new(settings);
    inventory.restore(state::decode(include_bytes!("../state-v1.json")).unwrap());
    inventory
}

#[test]
fn complete_once_every_scope_and_the_cluster_name_are_in() {
    let mut inventory = Inventory::new(&settings());
    assert_eq!(inventory.snapshot().expected, [name(API)]);
    inventory.list("default", &[]);
    assert!(!inventory.snapshot().complete);
    inventory.list("kube-system", &[]);
    assert!(inventory.snapshot().complete);

    let mut inventory = Inventory::new(&ClusterWatch { cluster: None, ..settings() });
    inventory.list("default", &[apiserver(&["192.0.2.1"])]);
    inventory.list("kube-system", &[]);
    assert!(!inventory.snapshot().complete && inventory.state().is_none());
    inventory.set_cluster(Some(name("demo.k8s.local")));
    assert!(inventory.snapshot().complete);
    assert_eq!(inventory.addresses(API), ["192.0.2.1"]);
}

#[test]
fn slices_merge_and_terminating_endpoints_come_last() {
    const ETCD: &str = "etcd.internal.demo.k8s.local";
    let mut inventory = Inventory::new(&settings());
    let terminating = ["192.0.2.9".parse().unwrap()].into();
    let leaving = Slice { terminating, ..labelled("c", "etcd", &[]) };
    let first = labelled("a", "etcd", &["192.0.2.2", "192.0.2.1"]);
    let second = labelled("b", ETCD, &["192.0.2.2", "2001:db8::1"]);
    inventory.list("kube-system", &[first, second, leaving.clone()]);
    assert_eq!(inventory.addresses(ETCD), ["192.0.2.1", "192.0.2.2", "2001:db8::1"]);
    inventory.list("kube-system", &[leaving]);
    assert_eq!(inventory.addresses(ETCD), ["192.0.2.9"]);
    inventory.list("kube-system", &[]);
    assert!(inventory.snapshot().records.is_empty());
}

#[test]
fn a_labelled_service_stands_in_only_until_the_api_server_has_had_addresses() {
    let mut inventory = Inventory::new(&settings());
    let stand_in = [labelled("api", "api", &["192.0.2.50"])];
    inventory.list("kube-system", &stand_in);
    assert!(inventory.addresses(API).is_empty(), "the real slice is not listed yet");
    inventory.list("default", &[apiserver(&[])]);
    assert_eq!(inventory.addresses(API), ["192.0.2.50"]);
    inventory.list("kube-system", &[]);
    assert_eq!(inventory.addresses(API), ["192.0.2.50"]);
    inventory.list("kube-system", &stand_in);
    for slices in [&[apiserver(&["192.0.2.1"])][..], &[apiserver(&[])], &[]] {
        inventory.list("default", slices);
        assert_eq!(inventory.addresses(API), ["192.0.2.1"]);
        assert_eq!(inventory.apiserver_addresses(), ["192.0.2.1:6443".parse().unwrap()]);
    }
}

#[test]
fn a_named_service_does_not_make_its_label_trusted() {
    let mut inventory = Inventory::new(&with_service("web"));
    let (service, label) = (Some("web".into()), Some("kops-controller".into()));
    inventory.list("default", &[Slice { service, label, ..apiserver(&["192.0.2.7"]) }]);
    assert_eq!(inventory.lines(), ["named.example 192.0.2.7 EndpointSlice default/kubernetes"]);
}

#[test]
fn a_version_1_state_gives_its_records() {
    let inventory = restored(&ClusterWatch { cluster: None, ..with_service("registry") });
    assert_eq!(
        inventory.lines(),
        [
            "api.internal.demo.k8s.local 192.0.2.5 EndpointSlice default/kubernetes",
            "api.internal.demo.k8s.local 192.0.2.6 EndpointSlice default/kubernetes",
            "main.etcd.internal.demo.k8s.local 192.0.2.8 EndpointSlice kube-system/etcd-9fq4d",
            "named.example 2001:db8::7 EndpointSlice default/registry-x7k2p",
        ]
    );
    assert!(inventory.snapshot().complete);
    assert_eq!(inventory.snapshot().skipped, 1);
}

#[test]
fn a_state_is_read_by_the_settings_of_today() {
    let fewer = restored(&ClusterWatch { namespaces: Vec::new(), ..settings() });
    assert_eq!(fewer.snapshot().records.len(), 2);
    assert!(fewer.snapshot().complete);

    let mut more = with_service("never-seen");
    more.services.extend(with_service("registry").services);
    let more = restored(&more);
    assert_eq!(more.addresses("named.example"), ["2001:db8::7"]);
    assert_eq!(more.addresses(API), ["192.0.2.5", "192.0.2.6"]);
    assert!(!more.snapshot().complete, "the new Service is unknown, not absent");
}
