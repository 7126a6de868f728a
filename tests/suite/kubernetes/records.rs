//! Which slices become which answers.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use testbed::cluster::{Cluster, Options};
use testbed::dns::{self, RecordType, ResponseCode};
use testbed::namespace::isolated;
use testbed::scripted::Scripted;
use testbed::sidecar::Sidecar;
use testbed::wait::{wait_for, wait_until};
use testbed::{http, https};

use super::fixture::*;
use crate::log_text::WARNING;

const ETCD: &str = "main.etcd.internal.demo.k8s.local";

#[test]
#[ignore = "needs etcd kube-apiserver namespaces"]
fn a_pod_does_oidc_discovery_on_a_cluster_without_dns() {
    isolated(|| {
        let (cluster, token) =
            start_cluster(Options { name: "prod.example.com".into(), ..Options::default() });
        let (_volume, variables) = become_pod(&cluster, &token);
        let site = crate::site();
        let hosts = site.files.write("hosts", "");
        let mut command = site.command();
        clean_environment(&mut command, &site).envs(variables).args([
            "--kubernetes",
            &format!("--listen={}", site.dns),
            &format!("--http={}", site.http),
            &format!("--hosts={}", hosts.display()),
            "--upstream=127.0.0.1:5300",
            "--control=control.sock",
        ]);
        let sidecar = site.start_with(&mut command);
        wait_for_sync(&sidecar, true);

        let fetch = |url: &str| -> Value {
            let url: hyper::Uri = url.parse().unwrap();
            let host = url.host().unwrap().to_owned();
            let client = https::Client {
                address: format!("{}:443", sidecar.addresses(&host)[0]).parse().unwrap(),
                host,
                authority: cluster.authority.certificate(),
                token: token.clone(),
            };
            serde_json::from_str(&client.request("GET", url.path(), "").unwrap().body).unwrap()
        };
        let part = |index| -> Value {
            let bytes = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(index).unwrap());
            serde_json::from_slice(&bytes.unwrap()).unwrap()
        };
        let (header, claims) = (part(0), part(1));
        let issuer = claims["iss"].as_str().unwrap();
        assert_eq!(issuer, "https://api.internal.prod.example.com");
        let document = fetch(&format!("{issuer}/.well-known/openid-configuration"));
        assert_eq!(document["issuer"], issuer);
        let keys = fetch(document["jwks_uri"].as_str().unwrap());
        assert_eq!(keys["keys"][0]["kid"].as_str(), Some(header["kid"].as_str().unwrap()));
        assert_not_logged(&sidecar, &[WARNING, &token]);
    });
}

#[test]
#[ignore = "needs etcd kube-apiserver kube-controller-manager namespaces"]
fn the_cluster_flag_serves_a_service_without_a_selector_and_forwards_other_names() {
    isolated(|| {
        let (cluster, token) =
            start_cluster(Options { name: "prod.example.com".into(), ..Options::default() });
        let _mirrors_endpoints = testbed::node::controller_manager(&cluster);
        let _upstream = Scripted::start_at("127.0.0.1:5300".parse().unwrap(), |exchange| {
            exchange.send(&exchange.reply(ResponseCode::YXDomain));
        });
        let site = site_with(&cluster.kubeconfig(json!({ "token": token })));
        site.files.write("hosts", "192.0.2.11 events.etcd.internal.prod.example.com\n");
        let mut command = site.command();
        clean_environment(&mut command, &site).args([
            "--cluster=prod.example.com",
            "--kubeconfig=kubeconfig",
            "--hosts=hosts",
            &format!("--listen={}", site.dns),
            "--upstream=127.0.0.1:5300",
            "--control=control.sock",
        ]);
        let sidecar = site.start_with(&mut command);

        let (core, ports) = ("/api/v1/namespaces/kube-system", json!([{ "port": 2379 }]));
        let service = json!({ "metadata": { "name": "etcd" }, "spec": { "ports": ports } });
        cluster.call("POST", &format!("{core}/services"), &service);
        let endpoints = json!({
            "metadata": { "name": "etcd", "labels": { KOPS_LABEL: "main.etcd" } },
            "subsets": [{ "addresses": [{ "ip": "192.0.2.10" }], "ports": ports }],
        });
        cluster.call("POST", &format!("{core}/endpoints"), &endpoints);
        wait_for("the mirrored slice", RECOVERY, || {
            (sidecar.addresses("main.etcd.internal.prod.example.com") == ["192.0.2.10"])
                .then_some(())
        });
        assert_eq!(sidecar.addresses("events.etcd.internal.prod.example.com"), ["192.0.2.11"]);
        for name in ["other.internal.prod.example.com", "etcd.internal.prod.example.com"] {
            let code = sidecar.rcode(name, RecordType::A);
            assert_eq!(code, ResponseCode::YXDomain, "{name} was not forwarded");
        }
    });
}

#[test]
#[ignore = "needs etcd kube-apiserver namespaces"]
fn slices_become_answers() {
    isolated(|| {
        let (cluster, token) = start_cluster(Options::default());
        create_namespace(&cluster, "apps");
        grant(&cluster, "apps", &["list", "watch"]);
        let site = site_with(&cluster.kubeconfig(json!({ "token": token })));
        site.files.write("hosts", format!("192.0.2.200 {API} {ETCD}\n"));
        let sidecar = serve(
            site,
            "hosts hosts k8s.local 192.0.2.0/24
            endpoints k8s.local 192.0.2.0/24 {
                kubeconfig kubeconfig
                service apps/web web.k8s.local www.k8s.local
                ttl 17
            }",
        );
        assert_serves_api(&sidecar);
        assert_eq!(sidecar.ask(API, RecordType::A).answers[0].ttl, 17);
        let pointers = sidecar.ask("1.2.0.192.in-addr.arpa", RecordType::PTR);
        assert_eq!(dns::answers(&pointers), [format!("{API}.")]);

        conditions_choose_the_endpoints(&cluster, &sidecar);
        only_trusted_labels_and_named_services_count(&cluster, &sidecar);
        bad_objects_are_skipped_with_one_warning(&cluster, &sidecar);
    });
}

fn conditions_choose_the_endpoints(cluster: &Cluster, sidecar: &Sidecar) {
    assert_eq!(sidecar.addresses(ETCD), ["192.0.2.200"], "the hosts file has it so far");
    let leaving = json!({ "ready": false, "serving": true, "terminating": true });
    let not_ready = [
        endpoint("192.0.2.12", json!({ "ready": false })),
        endpoint("192.0.2.13", leaving),
        endpoint("192.0.2.14", json!({ "ready": false, "serving": false, "terminating": true })),
    ];
    create_labelled(cluster, "short", "main.etcd", &[ready("192.0.2.10")]);
    create_labelled(cluster, "not-ready", "main.etcd", &not_ready);
    create_labelled(cluster, "six", "main.etcd", &[ready("2001:db8::10")]);
    create_labelled(
        cluster,
        "full",
        ETCD,
        &[ready("192.0.2.10"), endpoint("192.0.2.11", json!({}))],
    );
    sidecar.wait_for_addresses(ETCD, &["192.0.2.10", "192.0.2.11"]);
    assert_eq!(dns::answers(&sidecar.ask(ETCD, RecordType::AAAA)), ["2001:db8::10"]);
    let explanation = sidecar.text(&["explain", ETCD]);
    assert!(explanation.contains("EndpointSlice kube-system/full"), "{explanation}");
    let from_hosts = explanation.lines().find(|line| line.contains("192.0.2.200"));
    assert!(from_hosts.unwrap().ends_with("(overridden by endpoints)"), "{explanation}");

    set_endpoints(cluster, "short", &[]);
    delete_slice(cluster, "six");
    let unlabel = json!({ "metadata": { "labels": { KOPS_LABEL: null } } });
    cluster.call("PATCH", &format!("{}/full", slices("kube-system")), &unlabel);
    sidecar.wait_for_addresses(ETCD, &["192.0.2.13"]);
    delete_slice(cluster, "not-ready");
    sidecar.wait_for_addresses(ETCD, &["192.0.2.200"]);
}

fn only_trusted_labels_and_named_services_count(cluster: &Cluster, sidecar: &Sidecar) {
    let labels =
        |service, label| json!({ "kubernetes.io/service-name": service, KOPS_LABEL: label });
    create_slice(cluster, ("apps", "other"), labels("other", "stray"), &[ready("192.0.2.20")]);
    create_slice(cluster, ("apps", "web-1"), labels("web", "stray"), &[ready("192.0.2.21")]);
    create_slice(cluster, ("apps", "web-2"), labels("web", "stray"), &[ready("192.0.2.22")]);
    for name in ["web.k8s.local", "www.k8s.local"] {
        sidecar.wait_for_addresses(name, &["192.0.2.21", "192.0.2.22"]);
    }
    let code = |name| sidecar.rcode(name, RecordType::A);
    assert_eq!(code("stray.internal.demo.k8s.local"), ResponseCode::NXDomain);

    const CONTROLLER: &str = "kops-controller.internal.demo.k8s.local";
    create_labelled(cluster, "api", "api", &[ready("192.0.2.30")]);
    create_labelled(cluster, "controller", "kops-controller", &[ready("192.0.2.31")]);
    sidecar.wait_for_addresses(CONTROLLER, &["192.0.2.31"]);
    assert_eq!(sidecar.addresses(API), [API_ADDRESS], "default/kubernetes comes first");
    delete_slice(cluster, "controller");
    wait_until("the name to go", || code(CONTROLLER) == ResponseCode::NXDomain);
}

fn bad_objects_are_skipped_with_one_warning(cluster: &Cluster, sidecar: &Sidecar) {
    create_labelled(cluster, "bad-label", "a..b", &[ready("192.0.2.40")]);
    create_labelled(cluster, "foreign", "api.internal.other.k8s.local", &[ready("192.0.2.41")]);
    create_labelled(cluster, "bad-address", "good", &[ready("db.example.com")]);
    set_endpoints(cluster, "bad-label", &[ready("192.0.2.42")]);
    create_labelled(cluster, "good", "good", &[ready("192.0.2.43")]);
    sidecar.wait_for_addresses("good.internal.demo.k8s.local", &["192.0.2.43"]);
    assert!(sidecar.addresses("api.internal.other.k8s.local").is_empty());
    let log = sidecar.process.log();
    for name in ["bad-label", "foreign", "bad-address"] {
        let warning = format!("skipping EndpointSlice kube-system/{name}:");
        assert_eq!(log.matches(&warning).count(), 1, "{warning}");
    }
    assert_eq!(sidecar.metric("sidecar_dns_source_skipped_entries", &["endpoints"]), 3.0);
}

#[test]
#[ignore = "needs etcd kube-apiserver namespaces"]
fn an_issuer_that_does_not_name_the_cluster_is_reported() {
    isolated(|| {
        let flags = vec!["--service-account-issuer=https://oidc.example.com/demo".into()];
        let (cluster, token) = start_cluster(Options { flags, ..Options::default() });
        create_labelled(&cluster, "etcd", "main.etcd", &[ready("192.0.2.10")]);
        let start = |option: &str| {
            let site = site_with(&cluster.kubeconfig(json!({ "token": token })));
            let sidecar = serve(
                site,
                &format!("endpoints k8s.local {{\nkubeconfig kubeconfig\n{option}\n}}"),
            );
            wait_for_sync(&sidecar, true);
            assert_eq!(http::get(sidecar.site.http, "/ready").status, 200);
            sidecar
        };

        let unnamed = start("apiserver control.k8s.local");
        unnamed.process.wait_for_log("\"https://oidc.example.com/demo\" is not api.internal.NAME");
        unnamed.process.wait_for_log("Set `cluster NAME`");
        assert_eq!(unnamed.addresses("control.k8s.local"), [API_ADDRESS]);

        let files = testbed::scratch::Scratch::default();
        let state = files.path("state");
        let named = start(&format!("cluster demo.k8s.local\nstate {}", state.display()));
        assert_serves_api(&named);
        assert_eq!(named.addresses(ETCD), ["192.0.2.10"]);
        assert_not_logged(&named, &[WARNING]);

        // A name that was known stays, as when a cluster has moved its issuer.
        let holds_all = |text: String| text.contains(API_ADDRESS) && text.contains("192.0.2.10");
        testbed::wait::wait_until("the state file", || {
            std::fs::read_to_string(&state).is_ok_and(holds_all)
        });
        drop(named);
        let moved = start(&format!("state {}", state.display()));
        moved.process.wait_for_log("is not api.internal.NAME");
        assert_serves_api(&moved);
    });
}
