//! The same kubeconfigs and environments, given to kubectl and to us.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use testbed::cluster::{Cluster, Options};
use testbed::namespace::isolated;
use testbed::pki::{self, Authority};
use testbed::process::command;
use testbed::scratch::Scratch;

use super::fixture::*;
use super::peers::{Relay, tls_proxy};
use crate::log_text::IN_SYNC;

/// Nothing listens there.
const DEAD_PROXY: &str = "http://127.0.0.1:9";
/// The API server has a self-signed certificate for this name.
const PINNED: &str = "pinned.example";

#[derive(Clone, Copy)]
enum Expected {
    BothAccept,
    /// With what we log.
    BothRefuse(&'static str),
    /// The manual lists these exceptions.
    OnlyWeAccept,
    OnlyWeRefuse(&'static str),
}
use Expected::*;

/// What a row changes of a working kubeconfig: fields of `cluster` and `user`, more `files`, and the `env`.
type Row = (&'static str, Value, Expected);

#[test]
#[ignore = "needs etcd kube-apiserver kubectl openssl namespaces"]
fn what_kubectl_accepts_we_accept() {
    isolated(|| {
        let (files, pinned) = (Scratch::default(), pki::self_signed(&[PINNED]));
        let [certificate, key] =
            [files.write("crt", &pinned.certificate), files.write("key", pinned.key)];
        let flags = vec![format!("--tls-sni-cert-key={},{}", certificate.display(), key.display())];
        let (cluster, token) = start_cluster(Options { flags, ..Options::default() });
        let rows = [
            certificates(&cluster, &pinned.certificate),
            documents(&cluster, &token),
            proxies(&cluster),
        ];
        for row in rows.concat() {
            compare(&cluster, &token, row);
        }
    });
}

#[rustfmt::skip]
fn certificates(cluster: &Cluster, pinned: &str) -> Vec<Row> {
    let client = |key| {
        let identity = cluster.authority.openssl_client(ACCOUNT, key);
        let user = json!({ "token": null, "client-certificate": "user.pem", "client-key": "user.pem" });
        json!({ "user": user, "files": { "user.pem": identity.key + &identity.certificate } })
    };
    let trusting = |authority: &str, name: &str| {
        json!({ "cluster": { "certificate-authority": "own.crt", "tls-server-name": name }, "files": { "own.crt": authority } })
    };
    let leaf = fs::read_to_string(cluster.files.path("apiserver.crt")).unwrap();
    let lookalike = pki::self_signed(&[PINNED]).certificate;
    let bundle = format!("# two\n{}\n{}", Authority::default().certificate(), cluster.authority.certificate());
    let (ours, other) = (cluster.authority.client(ACCOUNT), cluster.authority.client("other"));
    let mismatch = json!({ "client-certificate-data": BASE64_STANDARD.encode(ours.certificate), "client-key-data": BASE64_STANDARD.encode(other.key) });
    vec![
        ("a version 1 client, RSA", client("rsa:2048"), BothAccept),
        ("a version 1 client, P-384", client("ec -pkeyopt ec_paramgen_curve:P-384"), BothAccept),
        ("a version 1 client, Ed25519", client("ed25519"), BothAccept),
        ("a P-521 client", client("ec -pkeyopt ec_paramgen_curve:P-521"), OnlyWeRefuse("the client key is not")),
        ("another's key", json!({ "user": mismatch }), BothRefuse("is not for the client key")),
        ("a self-signed server", trusting(pinned, PINNED), BothAccept),
        ("another self-signed server", trusting(&lookalike, PINNED), BothRefuse("invalid peer certificate")),
        ("the server's own certificate", trusting(&leaf, API), BothAccept),
        ("the same under another name", trusting(&leaf, "other.example"), BothRefuse("not valid for name")),
        ("a bundle from Windows", trusting(&bundle.replace('\n', "\r\n"), API), BothAccept),
    ]
}

#[rustfmt::skip]
fn documents(cluster: &Cluster, token: &str) -> Vec<Row> {
    let after = |first: &str| json!({ "env": { "KUBECONFIG": "first::kubeconfig" }, "files": { "first": first } });
    let authority = BASE64_STANDARD.encode(cluster.authority.certificate());
    let wrapped = format!("{}\n{}\n", &authority[..64], &authority[64..]);
    let empty_user = json!({
        "tokenFile": "", "client-certificate": "", "client-certificate-data": "", "client-key": "",
        "client-key-data": "", "as": "", "as-uid": "", "username": "", "password": "", "exec": null,
    });
    let empty_cluster = json!({ "certificate-authority-data": "", "tls-server-name": "", "proxy-url": "" });
    let version = "client.authentication.k8s.io/v1beta1";
    let exec = json!({ "apiVersion": version, "command": "./plugin", "args": null, "env": [{ "name": "EMPTY", "value": "" }] });
    let plugin = json!({ "users": [{ "name": "tester", "user": { "exec": exec } }] }).to_string();
    let output = json!({ "apiVersion": version, "kind": "ExecCredential", "status": { "token": token } });
    let script = format!("#!/bin/sh\n[ \"${{EMPTY-unset}}\" = '' ] && echo '{output}'\n");
    vec![
        ("what kubectl writes for no settings", after("apiVersion: v1\nclusters: null\ncontexts: null\ncurrent-context: \"\"\nkind: Config\npreferences: {}\nusers: null\n"), BothAccept),
        ("an empty file", after(""), BothAccept),
        ("a byte order mark", after("\u{feff}kind: Config\r\npreferences: {}\r\n"), BothAccept),
        ("document markers", after("---\nkind: Config\n---\n# no more\n"), BothAccept),
        ("anchors", after(&format!("users: [{{name: a, user: &a {{token: {token}}}}}, {{name: tester, user: {{<<: *a}}}}]")), BothAccept),
        ("yes for true", after(&format!("clusters: [{{name: testbed, cluster: {{server: 'https://{API_ADDRESS}', insecure-skip-tls-verify: yes}}}}]")), BothAccept),
        ("extensions", after("extensions: [{name: a, extension: {since: 2020-01-01}}, {name: b, extension: null}, {name: c}]"), BothAccept),
        ("entries without a name or content", after("users: [{user: {}}, {name: a, user: null}]\nclusters: [{name: a}]"), BothAccept),
        ("an empty kind", after("kind: \"\"\napiVersion: \"\"\n"), BothAccept),
        ("an unused provider", after("users: [{name: old, user: {auth-provider: {name: gcp, config: null}}}]"), BothAccept),
        ("the first file's context", after("current-context: absent"), BothRefuse("it has no context \"absent\"")),
        ("a key that repeats", after("preferences: {}\npreferences: {}\n"), BothAccept),
        ("an unused context without a cluster", after("contexts: [{name: x, context: {namespace: shop}}]"), BothAccept),
        ("empty values", json!({ "user": empty_user, "cluster": empty_cluster }), BothAccept),
        ("base64 in lines", json!({ "cluster": { "certificate-authority": "", "certificate-authority-data": wrapped } }), BothAccept),
        ("a bare address", json!({ "cluster": { "server": format!("{API_ADDRESS}:443") } }), OnlyWeAccept),
        ("a last slash", json!({ "cluster": { "server": format!("https://{API_ADDRESS}/") } }), BothAccept),
        ("a token file and an old token", json!({ "user": { "token": "old", "tokenFile": "token" }, "files": { "token": format!("{token}\r\n") } }), BothAccept),
        ("a token and a missing file", json!({ "user": { "tokenFile": "absent" } }), BothAccept),
        ("a key without a certificate", json!({ "user": { "client-key": "kubeconfig" } }), BothAccept),
        ("files beside the kubeconfig", json!({ "env": { "KUBECONFIG": "a/first:kubeconfig" }, "files": { "a/first": "users: [{name: tester, user: {tokenFile: token}}]", "a/token": token } }), BothAccept),
        ("a plugin beside the kubeconfig", json!({ "env": { "KUBECONFIG": "a/first:kubeconfig" }, "files": { "a/first": plugin, "a/plugin": script } }), BothAccept),
        ("impersonation", json!({ "user": { "token": cluster.admin().token, "as": "nobody", "as-groups": ["system:masters"] } }), BothAccept),
        ("a wrong token", json!({ "user": { "token": "wrong" } }), BothRefuse("401 Unauthorized")),
    ]
}

#[rustfmt::skip]
fn proxies(cluster: &Cluster) -> Vec<Row> {
    let relay = Relay::start(cluster.address());
    let (proxy, by_name) = (&relay.address, format!("https://{API}"));
    let over_tls = tls_proxy(&cluster.authority, proxy);
    // The name does not resolve, so only a proxy leads there.
    let through = |url: String, env: Value| json!({ "cluster": { "server": by_name, "proxy-url": url }, "env": env });
    let despite_dead_proxy = |exceptions| json!({ "env": { "HTTPS_PROXY": DEAD_PROXY, "NO_PROXY": exceptions } });
    vec![
        ("bad exceptions", through(String::new(), json!({ "HTTPS_PROXY": format!("http://{proxy}"), "NO_PROXY": "localhost,,a b," })), BothAccept),
        ("a proxy without a scheme", through(String::new(), json!({ "https_proxy": proxy })), BothAccept),
        ("proxy-url and exceptions", through(format!("http://{proxy}"), json!({ "HTTPS_PROXY": DEAD_PROXY, "NO_PROXY": "*" })), BothAccept),
        ("a SOCKS proxy", through(format!("socks5://{proxy}"), json!({})), BothAccept),
        ("a proxy over TLS", through(over_tls, json!({})), BothAccept),
        ("a server on loopback", json!({ "cluster": { "server": relay.url() }, "env": { "HTTPS_PROXY": DEAD_PROXY } }), BothAccept),
        ("a proxy with a last slash", through(String::new(), json!({ "HTTPS_PROXY": format!("http://{proxy}/") })), BothAccept),
        ("an unused proxy that is no URL", json!({ "env": { "HTTPS_PROXY": "http://<your proxy>", "NO_PROXY": "*" } }), BothAccept),
        ("an excepted network", despite_dead_proxy(",192.0.2.0/24,"), BothAccept),
        ("an excepted port", despite_dead_proxy("192.0.2.1:443"), BothAccept),
        ("another port", despite_dead_proxy("192.0.2.1:6443"), BothRefuse("through the proxy")),
    ]
}

fn compare(cluster: &Cluster, token: &str, (name, changes, expected): Row) {
    println!("trying {name}");
    let entries = |part: &str| changes[part].as_object().into_iter().flatten();
    let mut document: Value =
        serde_json::from_str(&cluster.kubeconfig(json!({ "token": token }))).unwrap();
    for (list, part) in [("clusters", "cluster"), ("users", "user")] {
        entries(part).for_each(|(key, value)| document[list][0][part][key] = value.clone());
    }
    let site = site_with(&document.to_string());
    for (file, content) in entries("files") {
        let path = site.files.write(file, content.as_str().unwrap());
        fs::set_permissions(path, Permissions::from_mode(0o700)).unwrap();
    }
    let mut variables = vec![("KUBECONFIG", "kubeconfig")];
    variables.extend(entries("env").map(|(key, value)| (&**key, value.as_str().unwrap())));

    let mut kubectl = command("kubectl");
    clean_environment(&mut kubectl, &site).envs(variables.clone()).current_dir(site.files.root());
    let output = kubectl.args(["get", "--raw", &slices("default")]).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    let accepts = matches!(expected, BothAccept | OnlyWeRefuse(_));
    assert_eq!(output.status.success(), accepts, "{name}: {complaint}");

    let sidecar = serve_with(site, "endpoints k8s.local {\ncluster demo.k8s.local\n}", &variables);
    match expected {
        BothAccept | OnlyWeAccept => assert_serves_api(&sidecar),
        BothRefuse(message) | OnlyWeRefuse(message) => {
            sidecar.process.wait_for_log(message);
            assert_not_logged(&sidecar, &[IN_SYNC]);
        }
    }
}
