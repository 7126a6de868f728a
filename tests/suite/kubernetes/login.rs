//! ServiceAccounts, kubeconfigs, and what a refusal says.

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use testbed::cluster::{Cluster, Options};
use testbed::dns::{RecordType, ResponseCode};
use testbed::namespace::isolated;
use testbed::pki::Authority;
use testbed::wait::{wait_for, wait_until};

use super::fixture::*;
use super::peers::Relay;
use crate::log_text::WARNING;

#[test]
#[ignore = "needs etcd kube-apiserver namespaces"]
fn a_pod_follows_its_new_token_and_a_new_authority() {
    isolated(|| {
        let (mut cluster, old_token) = start_cluster(Options::default());
        let (volume, variables) = become_pod(&cluster, &old_token);
        let sidecar = serve_with(crate::site(), "endpoints k8s.local", &variables);
        assert_serves_api(&sidecar);
        let stream = QueryStream::start(sidecar.site.dns, API);

        // A new account of the same name makes the old token worthless.
        let account = "/api/v1/namespaces/kube-system/serviceaccounts/sidecar-dns";
        cluster.call("DELETE", account, &Value::Null);
        let new_token = create_account(&cluster);
        cluster.kill_apiserver();
        cluster.authority = Authority::default();
        cluster.files.write("ca.crt", cluster.authority.certificate());
        volume.replace("ca.crt", cluster.authority.certificate());
        cluster.start_apiserver();
        let refusal = format!("{ACCOUNT} (the pod's ServiceAccount) cannot list endpointslices");
        wait_for("the old token to be refused", RECOVERY, || {
            let log = sidecar.process.log();
            log.lines().any(|line| line.contains(&refusal) && line.contains("401")).then_some(())
        });

        volume.replace("token", &new_token);
        wait_for_sync(&sidecar, true);
        create_labelled(&cluster, "etcd", "etcd", &[ready("192.0.2.10")]);
        sidecar.wait_for_addresses("etcd.internal.demo.k8s.local", &["192.0.2.10"]);
        assert_eq!(stream.finish(), [[API_ADDRESS]]);
        assert_not_logged(&sidecar, &[&old_token, &new_token]);
    });
}

#[test]
#[ignore = "needs etcd kube-apiserver namespaces"]
fn kubeconfigs_log_in_and_refusals_are_explained() {
    isolated(|| {
        let (cluster, token) = start_cluster(Options::default());
        tokens_and_certificates(&cluster, &token);
        contexts_and_default_paths(&cluster, &token);
        certificate_checks_follow_the_kubeconfig(&cluster, &token);
        through_a_proxy(&cluster, &token);
        list_without_watch(&cluster, &token);
    });
}

fn tokens_and_certificates(cluster: &Cluster, token: &str) {
    let identity = cluster.authority.client(ACCOUNT);
    let inline = |pem| BASE64_STANDARD.encode(pem);
    let administrator = cluster.admin().token;
    let start = |user: Value, directives| {
        let site = site_with(&cluster.kubeconfig(user));
        site.files.write("token", format!("{token}\n"));
        site.files.write("user.crt", &identity.certificate);
        site.files.write("user.key", &identity.key);
        serve(site, directives)
    };
    let from_files = json!({ "client-certificate": "user.crt", "client-key": "user.key" });
    for user in [
        json!({ "token": token }),
        json!({ "tokenFile": "token" }),
        from_files.clone(),
        json!({
            "client-certificate-data": inline(&identity.certificate),
            "client-key-data": inline(&identity.key),
        }),
    ] {
        let sidecar = start(user, NAMED);
        assert_serves_api(&sidecar);
        assert_not_logged(&sidecar, &[WARNING]);
    }

    // Only the group of ServiceAccounts may read the discovery document by default.
    let unnamed = start(from_files, ENDPOINTS);
    unnamed.process.wait_for_log("cannot get /.well-known/openid-configuration");
    unnamed.process.wait_for_log("Set `cluster NAME`");
    wait_for_sync(&unnamed, true);

    let nobody = start(json!({ "token": administrator, "as": "nobody" }), NAMED);
    nobody.process.wait_for_log("User \"nobody\" cannot list");

    let wrong = start(json!({ "token": "wrong-s3cret" }), NAMED);
    wrong.process.wait_for_log(
        "kubeconfig cannot list endpointslices.discovery.k8s.io in namespace default \
         at https://192.0.2.1:443: 401 Unauthorized",
    );
    wrong.process.wait_for_log("user \"tester\" of ");
    assert_not_logged(&wrong, &["s3cret"]);
}

fn contexts_and_default_paths(cluster: &Cluster, token: &str) {
    let kubeconfig = cluster.kubeconfig(json!({ "token": token }));
    let elsewhere =
        kubeconfig.replace("\"current-context\":\"testbed\"", "\"current-context\":\"x\"");
    serve(site_with(&elsewhere), ENDPOINTS).process.wait_for_log("it has no context \"x\"");
    let chosen = "endpoints k8s.local {\nkubeconfig kubeconfig testbed\n}";
    assert_serves_api(&serve(site_with(&elsewhere), chosen));

    let variables = [("KUBECONFIG", "absent:kubeconfig")];
    assert_serves_api(&serve_with(site_with(&kubeconfig), "endpoints k8s.local", &variables));

    let sidecar = serve(crate::site(), "endpoints k8s.local");
    sidecar.process.wait_for_log("this is not a pod, and there is no kubeconfig at");
    sidecar.site.files.replace(".kube/config", &kubeconfig);
    assert_serves_api(&sidecar);
}

fn certificate_checks_follow_the_kubeconfig(cluster: &Cluster, token: &str) {
    let start = |mut settings: Value| {
        let text = cluster.kubeconfig(json!({ "token": token }));
        let mut kubeconfig: Value = serde_json::from_str(&text).unwrap();
        settings["server"] = format!("https://{API_ADDRESS}").into();
        kubeconfig["clusters"][0]["cluster"] = settings;
        serve(site_with(&kubeconfig.to_string()), NAMED)
    };
    let ours = BASE64_STANDARD.encode(cluster.authority.certificate());
    let other = BASE64_STANDARD.encode(Authority::default().certificate());
    assert_serves_api(&start(
        json!({ "certificate-authority-data": ours, "tls-server-name": API }),
    ));
    assert_serves_api(&start(json!({ "insecure-skip-tls-verify": true })));
    for settings in [
        json!({ "certificate-authority-data": other }),
        json!({ "certificate-authority-data": ours, "tls-server-name": "other.example" }),
    ] {
        start(settings).process.wait_for_log("invalid peer certificate");
    }
}

fn through_a_proxy(cluster: &Cluster, token: &str) {
    let proxy = Relay::start(cluster.address());
    let kubeconfig = cluster.kubeconfig_for(&format!("https://{API}"), json!({ "token": token }));
    let url = format!("http://user:s3cret@{}", proxy.address);
    assert_serves_api(&serve_with(site_with(&kubeconfig), ENDPOINTS, &[("HTTPS_PROXY", &url)]));
    let head = proxy.tunnels.lock()[0].clone();
    assert!(head.starts_with(&format!("CONNECT {API}:443 ")), "{head}");
    assert!(head.contains(&BASE64_STANDARD.encode("user:s3cret")), "{head}");
}

fn list_without_watch(cluster: &Cluster, token: &str) {
    create_namespace(cluster, "infra");
    grant(cluster, "infra", &["list"]);
    let relay = Relay::start(cluster.address());
    let site = site_with(&cluster.kubeconfig_for(&relay.url(), json!({ "token": token })));
    let start = Instant::now();
    let sidecar = serve(
        site,
        "endpoints k8s.local {\nkubeconfig kubeconfig\ncluster demo.k8s.local\nnamespaces infra\n}",
    );
    let refusal = "cannot watch endpointslices.discovery.k8s.io in namespace infra";
    sidecar.process.wait_for_log(refusal);
    sidecar.process.wait_for_log(ACCOUNT);
    sidecar.wait_for_addresses(API, &[API_ADDRESS]);

    // One connection is the other namespace's. Five growing pauses take at least 3.875 s.
    wait_until("six attempts", || relay.connections() > 6);
    assert!(start.elapsed() > Duration::from_millis(3800), "retries do not back off");
    assert_eq!(sidecar.process.log().matches(refusal).count(), 1);
    wait_for_sync(&sidecar, false);
    grant(cluster, "infra", &["watch"]);
    wait_for_sync(&sidecar, true);
}

#[test]
fn a_broken_kubeconfig_is_named_and_never_quoted() {
    let with_user = |user: &str| {
        format!(
            "current-context: c\ncontexts: [{{name: c, context: {{cluster: c, user: u}}}}]\n\
             clusters: [{{name: c, cluster: {{server: 'https://{}', insecure-skip-tls-verify: true}}}}]\n\
             users: [{{name: u, user: {user}}}]\n",
            testbed::net::unique_address()
        )
    };
    let one_line_key = BASE64_STANDARD.encode("-----BEGIN PRIVATE KEY----- s3cret\n");
    for (user, message) in [
        ("{token: s3cret, exec: 7}", "kubeconfig: line 4, column"),
        ("{tokenFile: absent}", "absent: No such file"),
        ("{token: \"s3cret\\nmore\"}", "has a control character"),
        (
            &format!(
                "{{client-certificate-data: {one_line_key}, client-key-data: {one_line_key}}}"
            ),
            "its key is not valid PEM",
        ),
        ("{auth-provider: {name: azure, config: {access-token: s3cret}}}", "kubelogin"),
        ("{auth-provider: {name: oidc, config: {client-secret: s3cret}}}", "no `refresh-token`"),
        (
            "{exec: {command: no-such-plugin, installHint: Ask IT}}",
            "\"no-such-plugin\" is not installed: Ask IT",
        ),
        (
            "{exec: {command: sh, args: [-c, 'echo s3cret; echo s3cret >&2; exit 3']}}",
            "\"sh\" failed (exit status: 3)",
        ),
        ("{exec: {command: echo, args: [s3cret]}}", "other than the expected JSON"),
    ] {
        let sidecar = serve(site_with(&with_user(user)), ENDPOINTS);
        sidecar.process.wait_for_log(message);
        assert_eq!(sidecar.rcode(API, RecordType::A), ResponseCode::ServFail);
        assert_not_logged(&sidecar, &["s3cret"]);
    }
}
