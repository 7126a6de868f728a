//! Credentials that a program or a token server issues.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use testbed::cluster::{Cluster, Options};
use testbed::http;
use testbed::namespace::isolated;
use testbed::pki::Authority;
use testbed::process::{command, run};
use testbed::sidecar::Sidecar;
use testbed::wait::wait_until;

use super::fixture::*;
use super::peers::{Relay, token_server};
use crate::log_text::{IN_SYNC, WARNING};

fn plugin(script: &str) -> Value {
    json!({ "exec": {
        "apiVersion": "client.authentication.k8s.io/v1",
        "interactiveMode": "IfAvailable",
        "provideClusterInfo": true,
        "command": "sh",
        "args": ["-c", script],
        "env": [{ "name": "OUTPUT", "value": "credential" }],
    }})
}

fn provider(name: &str, config: Value) -> Value {
    json!({ "auth-provider": { "name": name, "config": config } })
}

fn in_seconds(seconds: i64) -> String {
    (Timestamp::now() + SignedDuration::from_secs(seconds)).to_string()
}

fn read(sidecar: &Sidecar, file: &str) -> String {
    fs::read_to_string(sidecar.site.files.path(file)).unwrap_or_default()
}

#[test]
#[ignore = "needs etcd kube-apiserver kubectl openssl namespaces"]
fn plugins_and_providers_log_in_and_renew() {
    isolated(|| {
        let (cluster, token) = start_cluster(Options::default());
        a_plugin_runs_again_after_a_refusal(&cluster, &token);
        a_plugin_runs_again_after_expiry(&cluster, &token);
        oidc_follows_rotating_refresh_tokens(&cluster, &token);
        oidc_leaves_kubectl_logged_in(&cluster, &token);
        gcp_runs_a_command(&cluster, &token);
        gcp_reads_credentials_files(&cluster, &token);
    });
}

const COUNTING: &str = "echo \"$KUBERNETES_EXEC_INFO\" >>runs; cat \"$OUTPUT\"";

fn a_plugin_runs_again_after_a_refusal(cluster: &Cluster, token: &str) {
    let output = |token: &str| json!({ "status": { "token": token } }).to_string();
    let site = site_with(&cluster.kubeconfig(plugin(COUNTING)));
    site.files.write("credential", output("revoked-s3cret"));
    let sidecar = serve(site, NAMED);
    sidecar.process.wait_for_log("401 Unauthorized");
    sidecar.site.files.replace("credential", output(token));
    assert_serves_api(&sidecar);
    assert_not_logged(&sidecar, &["s3cret", token]);

    let input: Value =
        serde_json::from_str(read(&sidecar, "runs").lines().next().unwrap()).unwrap();
    assert_eq!(input["apiVersion"], "client.authentication.k8s.io/v1");
    assert_eq!(input["spec"]["interactive"], false);
    assert_eq!(input["spec"]["cluster"]["server"], "https://192.0.2.1:443");
    assert!(input["spec"]["cluster"]["proxy-url"].is_null());
}

fn a_plugin_runs_again_after_expiry(cluster: &Cluster, token: &str) {
    let identity = cluster.authority.client(ACCOUNT);
    let certificate =
        json!({ "clientCertificateData": identity.certificate, "clientKeyData": identity.key });
    for mut status in [json!({ "token": token }), certificate] {
        let mut lasting = |seconds| {
            status["expirationTimestamp"] = in_seconds(seconds).into();
            json!({ "status": status }).to_string()
        };
        let relay = Relay::start(cluster.address());
        let site = site_with(&cluster.kubeconfig_for(&relay.url(), plugin(COUNTING)));
        site.files.write("credential", lasting(1));
        let sidecar = serve(site, NAMED);
        assert_serves_api(&sidecar);

        sidecar.site.files.replace("credential", lasting(3600));
        sidecar.site.files.write("runs", "");
        for syncs in [2, 3] {
            relay.cut();
            wait_until("a new sync", || sidecar.process.log().matches(IN_SYNC).count() >= syncs);
        }
        assert_eq!(read(&sidecar, "runs").lines().count(), 1, "one run serves every later call");
    }
}

fn oidc_follows_rotating_refresh_tokens(cluster: &Cluster, token: &str) {
    let authority = Authority::default();
    let good = token.to_owned();
    let issuer = token_server(&authority, move |form| {
        assert_eq!((&*form["client_id"], &*form["client_secret"]), ("dns", "client s3cret&"));
        match &*form["refresh_token"] {
            "first-s3cret" => {
                json!({ "id_token": "revoked-s3cret", "refresh_token": "next-s3cret" })
            }
            "next-s3cret" => json!({ "id_token": good }),
            other => json!({ "error": "invalid_grant", "error_description": other }),
        }
    });
    let start = |id_token: &str, refresh_token: &str| {
        let config = json!({
            "idp-issuer-url": issuer,
            "idp-certificate-authority": "issuer.crt",
            "client-id": "dns",
            "client-secret": "client s3cret&",
            "id-token": id_token,
            "refresh-token": refresh_token,
        });
        let site = site_with(&cluster.kubeconfig(provider("oidc", config)));
        site.files.write("issuer.crt", authority.certificate());
        serve(site, NAMED)
    };
    let expired = format!("e30.{}.s3cret", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":1}"#));
    for (id_token, refresh_token) in [(token, "spent-s3cret"), (&expired, "first-s3cret")] {
        let sidecar = start(id_token, refresh_token);
        assert_serves_api(&sidecar);
        assert_not_logged(&sidecar, &["s3cret", token]);
    }
    let refused = start(&expired, "spent-s3cret");
    refused.process.wait_for_log(&format!("{issuer} answered 400 Bad Request (invalid_grant)"));
    assert_not_logged(&refused, &["s3cret"]);
}

fn oidc_leaves_kubectl_logged_in(cluster: &Cluster, token: &str) {
    let (authority, token) = (Authority::default(), token.to_owned());
    let renewals = Arc::new(AtomicUsize::new(0));
    let count = renewals.clone();
    // Each refresh token is good for one use.
    let issuer = token_server(&authority, move |form| {
        let number = count.fetch_add(1, SeqCst);
        match form["refresh_token"] == format!("s3cret-{number}") {
            true => json!({ "id_token": token, "refresh_token": format!("s3cret-{}", number + 1) }),
            false => json!({ "error": "invalid_grant" }),
        }
    });
    let site_at = |number: usize| {
        let config = json!({
            "idp-issuer-url": issuer,
            "idp-certificate-authority": "issuer.crt",
            "client-id": "dns",
            "refresh-token": format!("s3cret-{number}"),
        });
        let site = site_with(&cluster.kubeconfig(provider("oidc", config)));
        site.files.write("issuer.crt", authority.certificate());
        site
    };

    let sidecar = serve(site_at(0), NAMED);
    assert_serves_api(&sidecar);
    assert!(read(&sidecar, "kubeconfig").contains("s3cret-1"));
    assert!(!sidecar.site.files.path("kubeconfig.lock").exists());
    let mut kubectl = command("kubectl");
    clean_environment(&mut kubectl, &sidecar.site).current_dir(sidecar.site.files.root());
    run(kubectl.args(["--kubeconfig", "kubeconfig", "get", "--raw", &slices("default")]));
    assert_eq!(renewals.load(SeqCst), 1);

    let site = site_at(1);
    site.files.write("kubeconfig.lock", "");
    let locked_out = serve(site, NAMED);
    locked_out.process.wait_for_log("cannot save the new OIDC refresh token");
    assert_serves_api(&locked_out);
    assert!(read(&locked_out, "kubeconfig").contains("s3cret-1"));
    assert_not_logged(&locked_out, &["s3cret"]);
}

fn gcp_runs_a_command(cluster: &Cluster, token: &str) {
    let config = json!({
        "access-token": "expired-s3cret",
        "expiry": in_seconds(-1),
        "cmd-path": "cat",
        "cmd-args": "-- credential",
        "token-key": "{.credential.access_token}",
        "expiry-key": "{.credential.token_expiry}",
    });
    let site = site_with(&cluster.kubeconfig(provider("gcp", config)));
    let credential = json!({ "access_token": token, "token_expiry": in_seconds(3600) });
    site.files.write("credential", json!({ "credential": credential }).to_string());
    let sidecar = serve(site, NAMED);
    assert_serves_api(&sidecar);
    assert_not_logged(&sidecar, &[WARNING]);
}

fn gcp_reads_credentials_files(cluster: &Cluster, token: &str) {
    let authority = Authority::default();
    let (sender, forms) = mpsc::channel();
    let tokens = json!({ "access_token": token, "expires_in": 3600 });
    let url = token_server(&authority, move |form| {
        sender.send(form.clone()).unwrap();
        tokens.clone()
    });
    let site = || {
        let site = site_with(&cluster.kubeconfig(provider("gcp", json!({}))));
        site.files.write("system.crt", authority.certificate());
        site
    };
    let trust = ("SSL_CERT_FILE", "system.crt");

    let sidecar = serve_with(site(), NAMED, &[trust]);
    sidecar.process.wait_for_log("the metadata server is never asked");
    let user = json!({
        "type": "authorized_user", "token_uri": url,
        "client_id": "id", "client_secret": "s3cret", "refresh_token": "refresh-s3cret",
    });
    let default_path = ".config/gcloud/application_default_credentials.json";
    sidecar.site.files.replace(default_path, user.to_string());
    assert_serves_api(&sidecar);
    assert_eq!(forms.try_recv().unwrap()["refresh_token"], "refresh-s3cret");

    let site = site();
    let key = run(command("openssl").args(["genpkey", "-algorithm", "RSA"]));
    let account = json!({
        "type": "service_account", "token_uri": url, "client_email": "dns@example.com", "private_key": key,
    });
    site.files.write("account.json", account.to_string());
    let sidecar =
        serve_with(site, NAMED, &[trust, ("GOOGLE_APPLICATION_CREDENTIALS", "account.json")]);
    assert_serves_api(&sidecar);
    let form = forms.try_recv().unwrap();
    let (message, signature) = form["assertion"].rsplit_once('.').unwrap();
    let decode = |text| BASE64_URL_SAFE_NO_PAD.decode(text).unwrap();
    let claims: Value =
        serde_json::from_slice(&decode(message.split_once('.').unwrap().1)).unwrap();
    assert_eq!((&claims["iss"], &claims["aud"]), (&account["client_email"], &account["token_uri"]));
    let files = &sidecar.site.files;
    files.write("key", &key);
    files.write("message", message);
    files.write("signature", decode(signature));
    let verify = ["dgst", "-sha256", "-prverify", "key", "-signature", "signature", "message"];
    run(command("openssl").current_dir(files.root()).args(verify));
}

#[test]
fn a_hanging_plugin_holds_up_neither_dns_nor_shutdown() {
    let server = format!("https://{}", testbed::net::unique_address());
    let user = plugin("sleep 120 & echo $! >child; wait");
    let site = site_with(&kubeconfig_without_cluster(&server, user));
    site.files.write("hosts", "192.0.2.5 node.k8s.local\n");
    let mut sidecar = serve(site, &format!("hosts hosts k8s.local\n{ENDPOINTS}"));
    wait_until("the plugin to start", || read(&sidecar, "child").ends_with('\n'));
    assert_eq!(sidecar.addresses("node.k8s.local"), ["192.0.2.5"]);
    assert_eq!(http::get(sidecar.site.http, "/health").status, 200);
    sidecar.process.wait_for_log("the credential plugin \"sh\" is still running");

    sidecar.process.terminate();
    let command_line = format!("/proc/{}/cmdline", read(&sidecar, "child").trim());
    wait_until("the plugin's child to be killed", || {
        fs::read(&command_line).unwrap_or_default().is_empty()
    });
}
