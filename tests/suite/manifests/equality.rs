//! The chart and the kustomizations make the same objects.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Checkout;

type Variables = BTreeMap<String, String>;

/// What deploy/settings ships with.
const EXAMPLE: &str = "clusterName=demo.k8s.local,clusterDNS=100.64.0.10";

#[test]
#[ignore = "needs helm kubectl"]
fn with_the_default_settings() {
    let checkout = Checkout::new();
    for mode in ["transparent", "stub", "daemonset", "takeover"] {
        assert_equal(&checkout, mode, &format!("{EXAMPLE},mode={mode}"));
    }
    assert_equal(&checkout, "stub-restricted", &format!("{EXAMPLE},hostsFile=false"));
    checkout.set("CLUSTER_NAME=", "");
    assert_equal(&checkout, "transparent", "mode=transparent");
    checkout.set("SEARCH_SHORTCUT=", "off");
    assert_equal(&checkout, "transparent", "mode=transparent,searchShortcut=false");
}

#[test]
#[ignore = "needs helm kubectl"]
fn with_every_setting_changed() {
    let (checkout, mut values) = (Checkout::new(), String::new());
    for (key, setting, value) in [
        ("newName: ", "localhost/dns", "image.repository=localhost/dns"),
        ("newTag: ", "next", "image.tag=next"),
        ("CLUSTER_NAME=", "prod.example.com", "clusterName=prod.example.com"),
        ("HTTP_PORT=", "19255", "httpPort=19255"),
        ("LOCAL_IP=", "2001:db8::11", "localIP=2001:db8::11"),
        ("CLUSTER_DNS=", "2001:db8:1::a", "clusterDNS=2001:db8:1::a"),
        ("CLUSTER_DOMAIN=", "cluster.test", "clusterDomain=cluster.test"),
        ("DNS64=", "dns64", "dns64.enabled=true"),
        ("DNS64_PREFIX=", "2001:db8:64::/96", "dns64.prefix=2001:db8:64::/96"),
        ("KERNEL_CACHE=", "cali*", "kernelCache={cali*}"),
        ("SEARCH_SHORTCUT=", "search_shortcut", "searchShortcut=true"),
    ] {
        checkout.set(key, setting);
        values += &format!("{value},");
    }
    let common = values.split_once("localIP").unwrap().0;
    assert_equal(&checkout, "stub", &format!("{common}mode=stub"));
    assert_equal(&checkout, "stub-restricted", &format!("{common}hostsFile=false"));
    assert_equal(&checkout, "daemonset", &format!("{values}mode=daemonset"));
    let values = values.replace("kernelCache={cali*},", "");
    assert_equal(&checkout, "takeover", &format!("{values}mode=takeover"));
    assert_equal(&checkout, "transparent", &format!("{values}mode=transparent,localIP="));
}

#[track_caller]
fn assert_equal(checkout: &Checkout, folder: &str, values: &str) {
    let [mut kustomized, templated] =
        [checkout.kustomize(&format!("deploy/{folder}")), checkout.template(values)].map(normalize);
    // Without a cluster's name, only the chart can leave out the right to read the API server's slice.
    kustomized.retain(|key, _| values.contains("clusterName") || !key.contains("apiserver"));
    // The same holds for CoreDNS's Corefile, if the search shortcut does not depend on it.
    for rules in kustomized.values_mut().filter_map(|it| it.get_mut("rules")?.as_array_mut()) {
        rules.retain(|it| !values.contains("searchShortcut") || it["resources"][0] != "configmaps");
    }
    assert_eq!(Vec::from_iter(kustomized.keys()), Vec::from_iter(templated.keys()), "{folder}");
    for (ours, theirs) in kustomized.values().zip(templated.values()) {
        assert!(ours == theirs, "deploy/{folder} has {ours:#}\nbut the chart has {theirs:#}");
    }
}

/// Takes out what differs by design: Helm's labels, and where the settings and the Corefile are kept.
fn normalize(objects: Vec<Value>) -> BTreeMap<String, Value> {
    let (config_maps, rest): (Vec<_>, Vec<_>) =
        objects.into_iter().partition(|object| object["kind"] == "ConfigMap");
    let normalized = rest.into_iter().map(|mut object| {
        remove_helm_labels(&mut object["metadata"]);
        if let Some(pod) = object.pointer_mut("/spec/template") {
            remove_helm_labels(&mut pod["metadata"]);
            inline_configuration(pod, &config_maps);
        }
        let metadata = &object["metadata"];
        (format!("{} {}/{}", object["kind"], metadata["namespace"], metadata["name"]), object)
    });
    normalized.collect()
}

fn remove(object: &mut Value, key: &str) -> Option<Value> {
    object.as_object_mut()?.remove(key)
}

fn remove_helm_labels(metadata: &mut Value) {
    let mut labels = remove(metadata, "labels").unwrap_or(json!({}));
    labels.as_object_mut().unwrap().retain(|key, _| !key.starts_with("app.kubernetes.io/"));
    metadata["labels"] = labels;
}

fn inline_configuration(pod: &mut Value, config_maps: &[Value]) {
    let data = |reference: &Value| {
        let found = config_maps.iter().find(|it| it["metadata"]["name"] == reference["name"]);
        found.expect("a ConfigMap")["data"].clone()
    };
    let mut server_variables = Variables::new();
    for list in ["/spec/initContainers", "/spec/containers"] {
        for container in pod.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            let variables = take_variables(container, data);
            let arguments = container["args"].as_array_mut().unwrap();
            for argument in arguments.iter_mut() {
                *argument = expand(argument, &variables, |name| format!("$({name})")).into();
            }
            arguments.retain(|argument| argument != "--kernel-cache=");
            // Their order means nothing, and patches change it.
            if let Some(mounts) = container.get_mut("volumeMounts").and_then(Value::as_array_mut) {
                mounts.sort_by_key(|mount| mount["name"].to_string());
            }
            if container["name"] == "sidecar-dns" {
                server_variables = variables;
            }
        }
    }

    let annotation = remove(&mut pod["metadata"]["annotations"], "sidecar-dns/Corefile");
    let volumes = pod["spec"]["volumes"].as_array_mut().unwrap();
    volumes.sort_by_key(|volume| volume["name"].to_string());
    let volume = volumes.iter_mut().find(|it| it["name"] == "sidecar-dns-config").unwrap();
    let corefile = annotation.unwrap_or_else(|| {
        let files = data(&volume["configMap"]);
        let imported =
            files["api-names.conf"].as_str().filter(|_| volume["configMap"]["items"].is_null());
        files["Corefile"]
            .as_str()
            .unwrap()
            .replace("import api-names*.conf", imported.unwrap_or_default())
            .into()
    });
    let corefile = expand(&corefile, &server_variables, |name| format!("{{${name}}}"));
    let corefile = inline_shortcut(corefile);
    let lines = corefile.lines().map(str::trim);
    *volume = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
}

/// The kustomizations choose among snippets where the chart has a condition.
fn inline_shortcut(mut corefile: String) -> String {
    while let Some(start) = corefile.find("\n(shortcut=") {
        let length = corefile[start..].find("\n}").unwrap();
        let snippet: String = corefile.drain(start..start + length + 2).collect();
        let (name, body) = snippet[2..length].split_once(") {").unwrap();
        corefile = corefile.replace(&format!("import {name}\n"), &format!("{body}\n"));
    }
    corefile
}

/// Removes the variables whose values are known ahead.
fn take_variables(container: &mut Value, data: impl Fn(&Value) -> Value) -> Variables {
    let mut variables = match remove(container, "envFrom") {
        Some(sources) => serde_json::from_value(data(&sources[0]["configMapRef"])).unwrap(),
        None => Variables::new(),
    };
    if let Some(env) = container.get_mut("env").and_then(Value::as_array_mut) {
        for known in env.extract_if(.., |variable| variable["value"].is_string()) {
            let [name, value] = ["name", "value"].map(|key| known[key].as_str().unwrap().into());
            variables.insert(name, value);
        }
    }
    variables
}

fn expand(text: &Value, variables: &Variables, placeholder: fn(&str) -> String) -> String {
    let text = text.as_str().unwrap().to_owned();
    variables.iter().fold(text, |text, (name, value)| text.replace(&placeholder(name), value))
}
