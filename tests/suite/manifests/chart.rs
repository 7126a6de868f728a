//! What the chart has beyond the kustomizations.

use std::fs;

use serde_json::{Value, json};
use testbed::process::{command, run};

use super::{Checkout, example, find, objects};

const STUB: &str = "clusterName=demo.k8s.local";
const DAEMONSET: &str = "clusterName=demo.k8s.local,clusterDNS=100.64.0.10,mode=daemonset";
const TAKEOVER: &str = "clusterName=demo.k8s.local,clusterDNS=100.64.0.10,mode=takeover";

const TRANSPARENT: &str = "mode=transparent";

fn pod(objects: &[Value]) -> &Value {
    objects.iter().find_map(|object| object.pointer("/spec/template")).expect("a workload")
}

fn with_values(checkout: &Checkout, base: &str, values: Value) -> Vec<Value> {
    checkout.files.write("values.json", values.to_string());
    checkout.template(&format!("{base} -f values.json"))
}

#[test]
#[ignore = "needs helm"]
fn refuses_mistakes_and_names_the_value() {
    let checkout = Checkout::new();
    for (base, mistake, named) in [
        ("mode=stub", "replicas=1", "clusterName is required"),
        (TRANSPARENT, "image.repository=", "image.repository is required"),
        (TRANSPARENT, "extraDirectives=cache 60", "use the values under cache"),
        (TRANSPARENT, "extraDirectives=log\nerrors", "`errors`, which the generated"),
        (TRANSPARENT, "stub.enabled=true", "clusterName is required"),
        (TAKEOVER, "stub.enabled=true", "needs service.clusterIP"),
        (TRANSPARENT, "localIP=169.254.20.11", "localIP needs mode"),
        (TRANSPARENT, "outsideNames=upstream", "outsideNames"),
        (TRANSPARENT, "dnsService=kube-dns", "dnsService"),
        (TRANSPARENT, "cache.ttl=0", "ttl"),
        (TRANSPARENT, "seLinuxOptions.kind=spc_t", "kind"),
        (STUB, "outsideNames=node", "outsideNames needs mode"),
        (STUB, "mode=sidecar", "mode"),
        (STUB, "mode=takeover", "clusterDNS"),
        (STUB, "mode=daemonset", "clusterDNS"),
        (STUB, "clustername=demo", "clustername"),
        (STUB, "clusterName=https://demo.k8s.local", "clusterName"),
        (STUB, "clusterName=demo.k8s.local {", "clusterName"),
        (STUB, "replicas=0", "replicas"),
        (STUB, "hostsFile=no", "hostsFile"),
        (STUB, "image.repository=localhost:5000/dns:1", "repository"),
        (STUB, "image.pullPolicy=never", "pullPolicy"),
        (STUB, "resources.limit.cpu=1", "limit"),
        (STUB, "resources.limits.memory=64MB", "memory"),
        (STUB, "podLabels.k8s-app=dns", "k8s-app"),
        (STUB, "podMonitor.enable=true", "enable"),
        (STUB, "dns64.enabled=true", "dns64 needs mode"),
        (STUB, "kernelCache={veth*}", "kernelCache needs mode"),
        (TRANSPARENT, "kernelCache={veth*}", "kernelCache needs mode daemonset"),
        (TAKEOVER, "kernelCache={*}", "kernelCache needs mode daemonset"),
        (TAKEOVER, "observeOnly=true", "observeOnly needs mode transparent"),
        (DAEMONSET, "pods.namespaces={shop}", "pods chooses which pods get the kernel cache"),
        (TRANSPARENT, "pods.exceptNamespaces={shop},podNames=false", "pods needs podNames"),
        (TRANSPARENT, "pods.namespaces={My_Team}", "namespaces"),
        (STUB, "logFormat=xml", "logFormat"),
        (STUB, "searchShortcut=true", "searchShortcut needs mode"),
        (TRANSPARENT, "searchShortcut=always", "searchShortcut"),
        (TRANSPARENT, "dnsConfigMap=coredns", "dnsConfigMap"),
        (DAEMONSET, "kernelCache=true", "kernelCache"),
        (DAEMONSET, "kernelCache={veth* cali*}", "kernelCache"),
        (STUB, "localIP=169.254.20.11", "localIP needs mode"),
        (STUB, "corefile=x,extraDirectives=log", "extraDirectives changes the generated Corefile"),
        (DAEMONSET, "clusterDNS=100.64.0.256", "clusterDNS"),
        (DAEMONSET, "clusterDNS=100.64.0.10:53", "clusterDNS"),
        (DAEMONSET, "localIP=100.64.0.10", "localIP must differ"),
        (DAEMONSET, "localIP=127.0.0.1", "pods can reach"),
        (DAEMONSET, "localIP=FE80::1", "pods can reach"),
        (DAEMONSET, "dns64.prefix=64:ff9b::/100", "prefix"),
        (DAEMONSET, "corefile=x,dns64.enabled=true", "dns64 changes the generated Corefile"),
        (TAKEOVER, "localIP=fd00::1", "same IP family"),
        (TAKEOVER, "networkPolicy.enabled=true", "networkPolicy needs mode stub"),
    ] {
        let mut helm = checkout.helm();
        helm.args([
            "template",
            "deploy/chart",
            "--set",
            "image.repository=dns",
            "--set",
            base,
            "--set",
            mistake,
        ]);
        let output = helm.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        let error = stderr.split_once("Error:").map(|(_, error)| error);
        assert!(error.is_some_and(|error| error.contains(named)), "{mistake}: {stderr}");
    }
}

#[test]
#[ignore = "needs helm"]
fn passes_the_usual_values_on() {
    let checkout = Checkout::new();
    let scheduling = json!({
        "affinity": { "nodeAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": [] } },
        "imagePullSecrets": [{ "name": "login" }],
        "nodeSelector": { "kubernetes.io/os": "linux", "pool": "system" },
        "priorityClassName": "high",
        "tolerations": [{ "key": "dedicated", "operator": "Exists" }],
        "topologySpreadConstraints": [{ "topologyKey": "rack", "maxSkew": 2 }],
    });
    let digest = format!("sha256:{}", "0".repeat(64));
    for base in [STUB, TAKEOVER] {
        let mut values = scheduling.clone();
        values["image"] = json!({ "tag": "2", "digest": digest, "pullPolicy": "Never" });
        values["seLinuxOptions"] = json!({ "type": "spc_t" });
        values["podLabels"] = json!({ "team": "network" });
        values["podAnnotations"] = json!({ "prometheus.io/scrape": "false" });
        values["resources"] = json!({ "limits": { "memory": "1Gi" } });
        let objects = with_values(&checkout, base, values);
        let (metadata, spec) = (&pod(&objects)["metadata"], &pod(&objects)["spec"]);
        let mut spec = spec.clone();
        // A node mode adds this, to leave out virtual nodes.
        let affinity = spec["affinity"]["nodeAffinity"].as_object_mut().unwrap();
        let added = affinity.remove("requiredDuringSchedulingIgnoredDuringExecution");
        assert_eq!(added.is_some(), base == TAKEOVER);
        for (key, value) in scheduling.as_object().unwrap() {
            assert_eq!(&spec[key], value);
        }
        assert_eq!(spec["securityContext"], json!({ "seLinuxOptions": { "type": "spc_t" } }));
        assert_eq!(metadata["labels"]["team"], "network");
        assert_eq!(metadata["annotations"]["prometheus.io/scrape"], "false");
        let limits = &spec["containers"][0]["resources"]["limits"];
        assert_eq!(limits, &json!({ "cpu": "1", "memory": "1Gi" }));
        let lists = [&spec["initContainers"], &spec["containers"]];
        for container in lists.into_iter().filter_map(Value::as_array).flatten() {
            assert_eq!(container["image"], format!("sidecar-dns:2@{digest}"));
            assert_eq!(container["imagePullPolicy"], "Never");
        }

        let none = json!({ "tolerations": [], "resources": { "limits": { "cpu": 0 } } });
        let objects = with_values(&checkout, base, none);
        assert_eq!(pod(&objects)["spec"]["containers"][0]["resources"]["limits"].get("cpu"), None);
        assert_eq!(pod(&objects)["spec"].get("tolerations"), None);
    }
}

#[test]
#[ignore = "needs helm"]
fn its_corefiles_are_valid_with_extra_text_and_on_ipv6() {
    let (checkout, site) = (Checkout::new(), crate::site());
    let corefile = |objects: &[Value]| {
        pod(objects)["metadata"]["annotations"]["sidecar-dns/Corefile"].as_str().unwrap().to_owned()
    };
    let ipv6 = "clusterDNS=fd00:5e4f:ce::a,dns64.enabled=true,searchShortcut=true";
    for (base, start, expected) in [
        (STUB.into(), "corp.example:1053 {", "corp.example"),
        (format!("{DAEMONSET},{ipv6}"), "corp.example {\nimport common", "dns64 64:ff9b::/96"),
        (format!("{DAEMONSET},clusterName="), "corp.example {\nimport common", "ready :9254"),
        (
            format!("{TAKEOVER},clusterName=,outsideNames=node"),
            "corp.example {\nimport common",
            "/etc/resolv.conf",
        ),
        (
            format!("{TRANSPARENT},outsideNames=node,cache.size=1000000,cache.ttl=300"),
            "corp.example {\nimport common",
            "success 1000000 300",
        ),
        (format!("{TAKEOVER},{ipv6}"), "corp.example {\nimport common", "dns64 64:ff9b::/96"),
    ] {
        // Helm must leave the braces of `template` alone.
        let block =
            format!("{start}\ntemplate IN A {{\nanswer \"{{{{ .Name }}}} A 192.0.2.1\"\n}}\n}}");
        let values = json!({ "extraCorefile": block, "extraDirectives": "log\nloadbalance" });
        let objects = with_values(&checkout, &base, values);
        let text = corefile(&objects);
        for part in [expected, &block, "\n    log\n    loadbalance\n"] {
            assert!(text.contains(part), "no {part} in {text}");
        }
        site.files.write("Corefile", text);
        let env = pod(&objects)["spec"]["containers"][0]["env"].as_array().unwrap();
        let env = env.iter().map(|variable| {
            (
                variable["name"].as_str().unwrap(),
                variable["value"].as_str().unwrap_or("2001:db8::1"),
            )
        });
        run(site.command().args(["check", "--intercept", "kube-system/kube-dns"]).envs(env));
    }

    let objects = checkout.template(&format!("{TAKEOVER},{ipv6}"));
    assert_eq!(pod(&objects)["spec"]["initContainers"][0]["args"][1], "fd00:90de:d95::2");
    let objects = with_values(&checkout, STUB, json!({ "corefile": ".:1053 {\n    whoami\n}\n" }));
    assert_eq!(corefile(&objects), ".:1053 {\n    whoami\n}\n");
}

#[test]
#[ignore = "needs helm"]
fn only_the_automatic_shortcut_may_read_a_config_map_and_only_that_one() {
    let checkout = Checkout::new();
    let made = |values: &str| checkout.template(&format!("{TRANSPARENT},{values}"));
    let objects = made("dnsConfigMap=dns/core.file");
    assert!(pod(&objects).to_string().contains("corefile dns/core.file"));
    let role =
        objects.iter().find(|it| it["kind"] == "Role" && it["metadata"]["namespace"] == "dns");
    let rule = json!({ "apiGroups": [""], "resources": ["configmaps"], "resourceNames": ["core.file"], "verbs": ["list", "watch"] });
    assert_eq!(role.unwrap()["rules"], json!([rule]));
    for (values, has_shortcut) in [
        ("searchShortcut=true", true),
        ("searchShortcut=true,serviceWatch=false", true),
        ("serviceWatch=false", false),
        // What `--reuse-values` gives after a release that had no `auto`.
        ("searchShortcut=false,dnsConfigMap=null", false),
    ] {
        let text = json!(made(values)).to_string();
        assert_eq!(text.contains("search_shortcut"), has_shortcut, "{values}");
        assert!(!text.contains("configmaps"), "{values}");
    }
    assert!(pod(&made("dnsConfigMap=null")).to_string().contains("corefile kube-system/coredns"));
    assert!(pod(&made("dnsService=dns/other")).to_string().contains("corefile dns/other"));
}

#[test]
#[ignore = "needs helm"]
fn the_manual_names_every_value_and_its_example_is_accepted() {
    let (checkout, page) = (Checkout::new(), crate::docs::page("settings.md"));
    let values = &objects(include_str!("../../../deploy/chart/values.yaml"))[0];
    for key in values.as_object().unwrap().keys() {
        assert!(page.contains(&format!("`{key}")), "the page lacks {key}");
    }
    checkout.files.write("values.yaml", example("settings.md", "extraCorefile"));
    let objects = checkout.template("hostsFile=true -f values.yaml");
    assert!(pod(&objects).to_string().contains("corp.example"));
}

#[test]
#[ignore = "needs helm"]
fn the_cache_is_tested_in_a_namespace_that_it_serves() {
    let checkout = Checkout::new();
    for (values, namespace) in [
        ("observeOnly=true", "dns"),
        ("pods.namespaces={shop,dns}", "dns"),
        ("pods.namespaces={bank,shop},pods.exceptNamespaces={bank}", "shop"),
        ("pods.exceptNamespaces={dns}", "default"),
        ("pods.exceptNamespaces={dns},test.namespace=shop", "shop"),
    ] {
        let template = "template names deploy/chart -n dns -s templates/tests/pods.yaml";
        let all = format!("{template} --set {TRANSPARENT},image.repository=dns,{values}");
        let made = objects(&checkout.run(checkout.helm(), &all));
        assert_eq!(find(&made, "Pod")["metadata"]["namespace"], namespace, "{values}");
    }
}

#[test]
#[ignore = "needs helm"]
fn the_package_holds_the_alerts_and_the_dashboards() {
    let checkout = Checkout::new();
    checkout.files.write("deploy/chart/dashboards/extra.json", r#"{"title": "{{node}}"}"#);
    checkout.run(
        checkout.helm(),
        &format!("lint --strict deploy/chart --set {TAKEOVER},image.repository=dns"),
    );
    checkout.run(checkout.helm(), "package deploy/chart");
    fs::remove_dir_all(checkout.files.path("deploy")).unwrap();

    let package = concat!("sidecar-dns-", env!("CARGO_PKG_VERSION"), ".tgz");
    let values =
        format!("{STUB},image.repository=sidecar-dns,alerts.enabled=true,dashboard.enabled=true");
    let made =
        objects(&checkout.run(checkout.helm(), &format!("template {package} --set {values}")));
    let rules = objects(include_str!("../../../deploy/alerts/rules.yaml"));
    assert_eq!(find(&made, "PrometheusRule")["spec"], rules[0]);
    let dashboards = find(&made, "ConfigMap");
    assert_eq!(dashboards["data"]["extra.json"], r#"{"title": "{{node}}"}"#);
    let shipped: Value = dashboards["data"]["sidecar-dns.json"].as_str().unwrap().parse().unwrap();
    assert_eq!(
        shipped,
        include_str!("../../../deploy/dashboards/sidecar-dns.json").parse::<Value>().unwrap()
    );
    assert_eq!(dashboards["metadata"]["labels"]["grafana_dashboard"], "1");
    let image = concat!("sidecar-dns:", env!("CARGO_PKG_VERSION"));
    assert_eq!(pod(&made)["spec"]["containers"][0]["image"], image);
}

#[test]
#[ignore = "needs helm"]
fn a_copy_of_the_chart_s_folder_renders_alone() {
    let checkout = Checkout::new();
    checkout.run(command("cp"), "-r deploy/chart copy");
    fs::remove_dir_all(checkout.files.path("deploy")).unwrap();
    let values = format!("{STUB},image.repository=dns,alerts.enabled=true,dashboard.enabled=true");
    let made = objects(&checkout.run(checkout.helm(), &format!("template ./copy --set {values}")));
    assert!(find(&made, "PrometheusRule")["spec"]["groups"].is_array());
    assert!(find(&made, "ConfigMap")["data"]["sidecar-dns.json"].is_string());
}

#[test]
#[ignore = "needs helm promtool"]
fn the_pod_monitor_finds_each_server_of_the_daemonset_once() {
    let checkout = Checkout::new();
    let objects = checkout.template(&format!("{TAKEOVER},podMonitor.enabled=true"));
    let monitor = &find(&objects, "PodMonitor")["spec"];
    assert_eq!(monitor["selector"], find(&objects, "DaemonSet")["spec"]["selector"]);

    // The operator only renames these fields.
    let rules = monitor["podMetricsEndpoints"][0]["relabelings"].to_string();
    let rules =
        rules.replace("sourceLabels", "source_labels").replace("targetLabel", "target_label");
    let mut targets = Vec::new();
    for address in ["192.0.2.10", "2001:db8::10"] {
        for container in ["setup-node", "sidecar-dns", "watch-node"] {
            let labels = json!({
                "__meta_kubernetes_pod_ip": address,
                "__meta_kubernetes_pod_container_name": container,
            });
            targets.push(json!({ "targets": [address], "labels": labels }));
        }
    }
    let rules: Value = serde_json::from_str(&rules).unwrap();
    let job = json!({ "job_name": "pods", "static_configs": targets, "relabel_configs": rules });
    checkout.files.write("prometheus.yaml", json!({ "scrape_configs": [job] }).to_string());
    let check = "check service-discovery --timeout 2s prometheus.yaml pods";
    let found: Vec<Value> =
        serde_json::from_str(&checkout.run(command("promtool"), check)).unwrap();
    let mut found =
        Vec::from_iter(found.iter().filter_map(|it| it["labels"]["__address__"].as_str()));
    found.sort_unstable();
    assert_eq!(found, ["192.0.2.10:9254", "[2001:db8::10]:9254"]);
}

#[test]
#[ignore = "needs helm"]
fn the_http_port_changes_everywhere() {
    let checkout = Checkout::new();
    let stub = format!("{STUB},networkPolicy.enabled=true");
    for base in [&*stub, TRANSPARENT, TAKEOVER, DAEMONSET] {
        let made = |port: u16| {
            let values = json!({ "httpPort": port, "podMonitor": { "enabled": true } });
            json!(with_values(&checkout, base, values)).to_string()
        };
        assert_eq!(made(19255), made(9254).replace("9254", "19255"));
    }
}

#[test]
#[ignore = "needs helm"]
fn the_network_policy_admits_the_ports_of_the_stub() {
    let peers = json!([{ "namespaceSelector": { "matchLabels": { "team": "monitoring" } } }]);
    let upstream = json!({ "ports": [{ "port": 853, "protocol": "TCP" }] });
    let values = json!({ "enabled": true, "metricsFrom": peers, "extraEgress": [upstream] });
    let objects = with_values(&Checkout::new(), STUB, json!({ "networkPolicy": values }));
    let policy = &find(&objects, "NetworkPolicy")["spec"];
    assert_eq!(policy["podSelector"], find(&objects, "Deployment")["spec"]["selector"]);

    let ports = pod(&objects)["spec"]["containers"][0]["ports"].as_array().unwrap().iter();
    let ports = Vec::from_iter(ports.map(|it| {
        json!({ "port": it["containerPort"], "protocol": it["protocol"].as_str().unwrap_or("TCP") })
    }));
    let ingress = json!([{ "ports": ports[..2] }, { "ports": ports[2..], "from": peers }]);
    assert_eq!(policy["ingress"], ingress);
    let api = [443, 6443].map(|port| json!({ "port": port, "protocol": "TCP" }));
    let dns = ["UDP", "TCP"].map(|protocol| json!({ "port": 53, "protocol": protocol }));
    assert_eq!(policy["egress"], json!([{ "ports": api }, { "ports": dns }, upstream]));
}

#[test]
#[ignore = "needs helm"]
fn the_transparent_mode_needs_no_value_and_may_bring_a_stub_of_its_own() {
    let checkout = Checkout::new();
    let objects = checkout.template(&format!(
        "{TRANSPARENT},updateStrategy.type=OnDelete,netnsDir=/run/docker/netns"
    ));
    let kinds = Vec::from_iter(objects.iter().map(|object| &object["kind"]));
    assert_eq!(
        kinds,
        [
            "PriorityClass",
            "ServiceAccount",
            "ClusterRole",
            "ClusterRoleBinding",
            "Role",
            "RoleBinding",
            "DaemonSet"
        ]
    );
    let least =
        json!(checkout.template(&format!("{TRANSPARENT},serviceWatch=false,podNames=false")))
            .to_string();
    assert!(
        ["ClusterRole", "service_watch", "DAC_OVERRIDE", "/var/lib/cni"]
            .iter()
            .all(|it| !least.contains(it))
    );
    assert_eq!(
        find(&objects, "DaemonSet")["spec"]["updateStrategy"],
        json!({ "type": "OnDelete" })
    );
    let spec = pod(&objects)["spec"].to_string();
    assert!(
        spec.contains("/run/docker/netns")
            && !spec.contains(r#""path":"/etc"#)
            && !spec.contains("privileged")
    );

    let stub = format!("{STUB},service.clusterIP=100.64.0.11");
    let both =
        checkout.template(&format!("{TRANSPARENT},{stub},stub.enabled=true,extraDirectives=log"));
    assert_eq!(find(&both, "Service")["spec"]["clusterIP"], "100.64.0.11");
    for object in checkout.template(&stub) {
        assert!(both.contains(&object), "{object:#}");
    }
}

#[test]
#[ignore = "needs helm"]
fn a_stub_beside_a_node_mode_is_scheduled_by_its_own_values() {
    let checkout = Checkout::new();
    let scheduling = |pool: &str| {
        let term = json!({ "matchExpressions": [{ "key": pool, "operator": "Exists" }] });
        let preferred = json!([{ "weight": 1, "preference": term }]);
        json!({
            "nodeSelector": { "kubernetes.io/os": "linux", "pool": pool },
            "affinity": { "nodeAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": preferred } },
            "tolerations": [{ "key": pool, "operator": "Exists" }],
        })
    };
    let alone = format!("{STUB},service.clusterIP=100.64.0.11");
    let beside = format!("{alone},{TRANSPARENT},stub.enabled=true");
    for own in [json!({}), scheduling("system")] {
        let mut values = scheduling("canary");
        values["stub"] = own.clone();
        let both = with_values(&checkout, &beside, values);
        assert_eq!(
            find(&both, "Deployment"),
            find(&with_values(&checkout, &alone, own), "Deployment")
        );
        assert_eq!(
            find(&both, "DaemonSet")["spec"]["template"]["spec"]["nodeSelector"]["pool"],
            "canary"
        );
    }
}

#[test]
#[ignore = "needs helm"]
fn only_the_modes_whose_address_pods_depend_on_may_evict_a_pod() {
    let checkout = Checkout::new();
    let own_class = |objects: &[Value]| {
        let name = &pod(objects)["spec"]["priorityClassName"];
        let mut classes = objects.iter().filter(|it| it["kind"] == "PriorityClass");
        classes.next().inspect(|it| assert_eq!(&it["metadata"]["name"], name)).cloned()
    };
    for base in [STUB, TRANSPARENT] {
        assert_eq!(own_class(&checkout.template(base)).unwrap()["preemptionPolicy"], "Never");
        for name in ["high", ""] {
            let values = format!("{base},priorityClassName={name}");
            assert_eq!(own_class(&checkout.template(&values)), None);
        }
    }
    for base in [TAKEOVER, DAEMONSET] {
        let objects = checkout.template(base);
        assert_eq!(own_class(&objects), None);
        assert_eq!(pod(&objects)["spec"]["priorityClassName"], "system-node-critical");
    }
}

#[test]
#[ignore = "needs helm"]
fn retries_can_be_turned_off_in_the_modes_that_have_them() {
    let checkout = Checkout::new();
    let is_off = |values: &str| {
        let objects = checkout.template(values);
        let arguments = pod(&objects)["spec"]["containers"][0]["args"].as_array().unwrap();
        arguments.contains(&json!("--retries=false"))
    };
    for (base, has_retries) in
        [(TRANSPARENT, true), (TAKEOVER, true), (DAEMONSET, false), (STUB, false)]
    {
        assert_eq!([is_off(base), is_off(&format!("{base},retries=false"))], [false, has_retries]);
    }
}

#[test]
#[ignore = "needs helm"]
fn the_choice_of_pods_observing_and_the_log_s_format_become_flags() {
    let checkout = Checkout::new();
    for (base, values, flag) in [
        (TRANSPARENT, "observeOnly=true", "--observe-only"),
        (TRANSPARENT, "pods.namespaces={shop,web}", "--pod-namespaces=shop,web"),
        (TAKEOVER, "pods.exceptNamespaces={kube-system}", "--except-pod-namespaces=kube-system"),
        (DAEMONSET, "logFormat=json", "--log-format=json"),
        (STUB, "logFormat=json", "--log-format=json"),
    ] {
        let has_flag = |values: &str| {
            let objects = checkout.template(values);
            pod(&objects)["spec"]["containers"][0]["args"]
                .as_array()
                .unwrap()
                .contains(&json!(flag))
        };
        assert_eq!(
            [has_flag(base), has_flag(&format!("{base},{values}"))],
            [false, true],
            "{flag}"
        );
    }
}

#[test]
#[ignore = "needs helm"]
fn a_stub_beside_a_node_mode_can_do_without_the_chart_s_priority_class() {
    let checkout = Checkout::new();
    let values = format!("{TAKEOVER},stub.enabled=true,service.clusterIP=100.64.0.11");
    let has_class =
        |values: &str| checkout.template(values).iter().any(|it| it["kind"] == "PriorityClass");
    assert!(has_class(&values) && !has_class(&format!("{values},stub.priorityClassName=ours")));
}

#[test]
#[ignore = "needs helm"]
fn values_that_an_installed_release_lacks_get_their_defaults() {
    let checkout = Checkout::new();
    let whole = [STUB, TAKEOVER, DAEMONSET].map(|base| checkout.template(base));
    let mut values = objects(include_str!("../../../deploy/chart/values.yaml")).remove(0);
    for key in
        "stub dnsService outsideNames cache httpPort netnsDir updateStrategy seLinuxOptions appArmorProfile serviceWatch podNames retries observeOnly pods logFormat"
            .split(' ')
    {
        values.as_object_mut().unwrap().remove(key).expect(key);
    }
    checkout.files.write("deploy/chart/values.yaml", values.to_string());
    assert_eq!([STUB, TAKEOVER, DAEMONSET].map(|base| checkout.template(base)), whole);
}
