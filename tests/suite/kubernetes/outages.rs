//! Answers while the API server is gone, and the ways back to it.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::{Value, json};
use testbed::cluster::Options;
use testbed::dns::{RecordType, ResponseCode};
use testbed::http;
use testbed::namespace::isolated;
use testbed::process::Signal;
use testbed::scripted::Scripted;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::{wait_for, wait_until};

use super::fixture::*;
use super::peers::Relay;
use crate::log_text::{IN_SYNC, WARNING};

const ETCD: &str = "etcd.internal.demo.k8s.local";
const WITH_STATE: &str = "endpoints k8s.local {\nkubeconfig kubeconfig\nstate state.json\n}";

fn code(sidecar: &Sidecar, name: &str) -> ResponseCode {
    sidecar.ask(name, RecordType::A).metadata.response_code
}

fn wait_for_state(sidecar: &Sidecar, texts: &[&str]) {
    wait_until(&format!("the state file to hold {texts:?}"), || {
        let state = fs::read_to_string(sidecar.site.files.path("state.json")).unwrap_or_default();
        texts.iter().all(|text| state.contains(text))
    });
}

#[test]
#[ignore = "needs etcd kube-apiserver namespaces"]
fn no_answer_is_wrong_or_missing_across_a_crash_a_reload_and_a_shutdown() {
    isolated(|| {
        let (mut cluster, token) = start_cluster(Options::default());
        create_labelled(&cluster, "old", "etcd", &[ready("192.0.2.10")]);
        let site = site_with(&cluster.kubeconfig(json!({ "tokenFile": "token" })));
        site.files.write("token", &token);
        let sidecar = serve(site, ENDPOINTS);
        assert_serves_api(&sidecar);
        let streams = [API, ETCD].map(|name| QueryStream::start(sidecar.site.dns, name));

        cluster.kill_apiserver();
        sidecar.process.wait_for_log("192.0.2.1:443: Connection refused");
        wait_for_sync(&sidecar, false);
        assert_eq!(http::get(sidecar.site.http, "/ready").status, 200);
        let changed =
            "endpoints k8s.local {\nkubeconfig kubeconfig\napiserver new.k8s.local $API\n}";
        sidecar.site.write_corefile(&Site::root_block(&changed.replace("$API", API)));
        sidecar.process.signal(Signal::USR1);
        sidecar.wait_for_addresses("new.k8s.local", &[API_ADDRESS]);

        // Locked out, it misses these events and must learn of both from one list.
        sidecar.site.files.replace("token", "locked-out");
        cluster.start_apiserver();
        delete_slice(&cluster, "old");
        create_labelled(&cluster, "new", "etcd", &[ready("192.0.2.11")]);
        sidecar.site.files.replace("token", &token);
        wait_for_sync(&sidecar, true);
        set_endpoints(&cluster, "new", &[ready("192.0.2.12")]);
        sidecar.wait_for_addresses(ETCD, &["192.0.2.12"]);

        // On SIGTERM the API server takes itself out of the slice. Its successor leaves it so.
        cluster.apiserver().signal(Signal::TERM);
        wait_until("the API server to stop listening", || {
            TcpStream::connect(cluster.address()).is_err()
        });
        cluster.kill_apiserver();
        wait_for_sync(&sidecar, false);
        cluster.options.flags.push("--endpoint-reconciler-type=none".into());
        cluster.start_apiserver();
        let slice = cluster.call("GET", &format!("{}/kubernetes", slices("default")), &Value::Null);
        assert!(slice["endpoints"][0].is_null(), "{slice}");
        wait_for_sync(&sidecar, true);

        let [api, etcd] = streams.map(QueryStream::finish);
        assert_eq!(api, [[API_ADDRESS]]);
        assert_eq!(etcd, [["192.0.2.10"], ["192.0.2.11"], ["192.0.2.12"]]);
    });
}

#[test]
#[ignore = "needs etcd kube-apiserver namespaces"]
fn the_state_file_bridges_a_start_without_the_api_server() {
    isolated(|| {
        let (mut cluster, token) = start_cluster(Options::default());
        create_labelled(&cluster, "etcd", "etcd", &[ready("192.0.2.10")]);
        let kubeconfig = cluster.kubeconfig(json!({ "token": token }));
        let first = serve(site_with(&kubeconfig), WITH_STATE);
        wait_for_state(&first, &["demo.k8s.local", "\"192.0.2.1\"", "192.0.2.10"]);
        let Sidecar { site, process } = first;
        drop(process);
        cluster.kill_apiserver();
        let state = site.files.path("state.json");
        let stamp = || state.metadata().map(|file| (file.ino(), file.modified().unwrap())).unwrap();
        let (saved, written) = (fs::read_to_string(&state).unwrap(), stamp());

        let restarted = serve(site, WITH_STATE);
        assert_eq!(restarted.addresses(API), [API_ADDRESS]);
        assert_eq!(restarted.addresses(ETCD), ["192.0.2.10"]);
        assert_eq!(code(&restarted, "absent.k8s.local"), ResponseCode::NXDomain);
        assert_eq!(http::get(restarted.site.http, "/ready").status, 200);

        let newer = saved.replace("\"version\": 1", "\"version\": 2");
        let unusable =
            [(&saved[..saved.len() / 2], "it is damaged"), (&newer, "it has format version 2")];
        let cold_starts = unusable.map(|(content, cause)| {
            let site = site_with(&kubeconfig);
            site.files.write("state.json", content);
            let sidecar = serve(site, WITH_STATE);
            sidecar.process.wait_for_log(&format!("state.json: {cause}"));
            assert_eq!(code(&sidecar, API), ResponseCode::ServFail);
            assert_eq!(http::get(sidecar.site.http, "/ready").status, 503);
            sidecar
        });

        cluster.start_apiserver();
        for sidecar in &cold_starts {
            assert_serves_api(sidecar);
            assert_eq!(http::get(sidecar.site.http, "/ready").status, 200);
            wait_for_state(sidecar, &[&saved]);
        }
        assert_serves_api(&restarted);
        assert_eq!(stamp(), written, "nothing changed, so nothing is written");
        set_endpoints(&cluster, "etcd", &[ready("192.0.2.11")]);
        wait_for_state(&restarted, &["192.0.2.11"]);
    });
}

#[test]
#[ignore = "needs etcd kube-apiserver namespaces"]
fn reaching_the_api_server_needs_no_resolver() {
    isolated(|| {
        const SERVICE_ADDRESS: &str = "198.51.100.1";
        let certificate_names = vec![SERVICE_ADDRESS.into()];
        let (cluster, token) =
            start_cluster(Options { port: 6443, certificate_names, ..Options::default() });
        let resolver = Scripted::start_at("127.0.0.1:53".parse().unwrap(), |exchange| {
            exchange.send(&exchange.reply(ResponseCode::NXDomain));
        });
        let site_for =
            |server| site_with(&cluster.kubeconfig_for(server, json!({ "token": token })));
        let by_name = format!("https://{API}:6443");

        let site = site_for(&by_name);
        site.files.write("hosts", format!("{API_ADDRESS} {API}\n"));
        let with_hosts = format!("hosts hosts k8s.local\n{WITH_STATE}");
        let from_hosts = serve(site, &with_hosts);
        assert_serves_api(&from_hosts);
        assert!(resolver.received().is_empty());
        wait_for_state(&from_hosts, &["\"192.0.2.1\"", "labelled"]);
        let state = fs::read_to_string(from_hosts.site.files.path("state.json")).unwrap();

        // Every remembered address is gone, and shadows the hosts file's good one.
        let site = site_for(&by_name);
        site.files.write("hosts", format!("{API_ADDRESS} {API}\n"));
        site.files.write("state.json", state.replace(API_ADDRESS, "192.0.2.77"));
        assert_serves_api(&serve(site, &with_hosts));

        // A new pod has no route to the service address, no state, and perhaps no cluster name.
        let (_volume, mut variables) = become_pod(&cluster, &token);
        variables[0].1 = SERVICE_ADDRESS;
        for option in ["", "cluster demo.k8s.local"] {
            let site = crate::site();
            site.files.write("hosts", format!("{API_ADDRESS} {API}\n"));
            let directives = format!("hosts hosts k8s.local\nendpoints k8s.local {{\n{option}\n}}");
            let pod = serve_with(site, &directives, &variables);
            assert_serves_api(&pod);
            pod.process.wait_for_log("at its endpoint 192.0.2.1:6443");
        }

        // The configured address is dead, or has no record; the learnt one has another port.
        for server in ["https://127.0.0.1:444", "https://kubernetes.default.svc"] {
            let site = site_for(server);
            site.files.write("state.json", &state);
            let sidecar = serve(site, WITH_STATE);
            assert_serves_api(&sidecar);
            sidecar.process.wait_for_log("at its endpoint 192.0.2.1:6443");
        }

        let site = site_for("https://other.example");
        site.files.write("state.json", &state);
        let mistrusting = serve(site, WITH_STATE);
        mistrusting.process.wait_for_log("192.0.2.1:6443: invalid peer certificate");
        assert_not_logged(&mistrusting, &[IN_SYNC]);
    });
}

#[test]
#[ignore = "needs etcd kube-apiserver namespaces"]
fn a_silent_connection_is_noticed_and_a_quiet_one_is_kept() {
    isolated(|| {
        let (cluster, token) = start_cluster(Options::default());
        create_labelled(&cluster, "etcd", "etcd", &[ready("192.0.2.10")]);
        let [(failing, cut_off), (sound, undisturbed)] = [(); 2].map(|()| {
            let relay = Relay::start(cluster.address());
            let kubeconfig = cluster.kubeconfig_for(&relay.url(), json!({ "token": token }));
            let sidecar = serve(site_with(&kubeconfig), ENDPOINTS);
            assert_serves_api(&sidecar);
            (relay, sidecar)
        });
        let (connections, sends) = (sound.connections(), sound.sends.load(SeqCst));
        let stream = QueryStream::start(cut_off.site.dns, ETCD);

        failing.silent.store(true, SeqCst);
        set_endpoints(&cluster, "etcd", &[ready("192.0.2.11")]);
        let limit = Duration::from_secs(60);
        wait_for("the silence to be noticed", limit, || {
            cut_off.process.log().contains("the connection went silent").then_some(())
        });
        // The relay still accepts connections, so only the learnt address can bring this.
        cut_off.wait_for_addresses(ETCD, &["192.0.2.11"]);
        assert_eq!(stream.finish(), [["192.0.2.10"], ["192.0.2.11"]]);

        wait_for("two pings", limit, || (sound.sends.load(SeqCst) >= sends + 2).then_some(()));
        set_endpoints(&cluster, "etcd", &[ready("192.0.2.12")]);
        undisturbed.wait_for_addresses(ETCD, &["192.0.2.12"]);
        assert_eq!(sound.connections(), connections);
        assert_not_logged(&undisturbed, &[WARNING]);
    });
}
