//! Pods' names, floods and answers in `top` and `tail`, and a live answer in `explain`.

use serde_json::json;
use testbed::process::run;

use super::*;

fn note_pod(server: &Sidecar, file: &str, (namespace, name): (&str, &str), address: &str) {
    let arguments =
        json!([["K8S_POD_NAMESPACE", namespace], ["K8S_POD_NAME", name], ["IgnoreUnknown", "1"]]);
    let attachment = json!({ "kind": "cniCacheV1", "cniArgs": arguments, "result": { "ips": [{ "address": address }] } });
    server.site.files.write(&format!("results/{file}"), attachment.to_string());
}

#[test]
#[ignore = "needs namespaces"]
fn pods_are_named_and_can_be_picked() {
    testbed::namespace::isolated(|| {
        let (server, _upstream) = start();
        server.site.files.write("results/damaged", "{");
        note_pod(&server, "lo", ("shop", "web-1"), "127.0.0.1/8");
        let sockets = [(11, "shop", "web-1"), (12, "shop", "web-12"), (13, "other", "\x1b[2J")]
            .map(|(host, namespace, name)| {
                let address = format!("192.0.2.{host}");
                testbed::namespace::add_address(&address);
                note_pod(&server, &address, (namespace, name), &format!("{address}/24"));
                dns::udp_socket_from(address.parse().unwrap(), server.site.dns, PATIENCE).unwrap()
            });
        for (filter, expected) in [
            ("--pod shop/web-1", json!(["shop/web-1"])),
            ("--pod shop/web", json!(["shop/web-1", "shop/web-12"])),
            ("--pod shop", json!(["shop/web-1", "shop/web-12"])),
            ("--client 192.0.2.13", json!(["other/\x1b[2J"])),
        ] {
            let tail = watch(&server, &format!("tail --json --cni-results results {filter}"));
            sockets.iter().rev().for_each(|socket| drop(ask(socket, "www.example")));
            let mut pods: Vec<_> = lines(&tail, expected.as_array().unwrap().len())
                .iter()
                .map(|it| it["pod"].to_string())
                .collect();
            pods.sort();
            assert_eq!(format!("[{}]", pods.join(",")), expected.to_string(), "{filter}");
            drop(tail);
            wait_until("the watcher to end", || watchers(&server) == 0);
        }
        let mut top = watch(&server, "top --for 2 --cni-results results --pod other");
        sockets.iter().for_each(|socket| drop(ask(socket, "www.example")));
        top.wait_for_exit();
        top.wait_for_log("192.0.2.13 other/");
        assert!(!top.log().contains("shop") && !top.log().contains('\x1b'), "{}", top.log());
        let refusal =
            subcommand(&server, "tail --cni-results results --pod absent").output().unwrap();
        assert!(
            String::from_utf8_lossy(&refusal.stderr).contains("has no pod `absent`"),
            "{refusal:?}"
        );
    });
}

#[test]
fn top_groups_new_names_by_their_suffix() {
    let (server, _upstream) = start();
    let top = top_of(&server, || {
        for number in 0..60 {
            for name in [
                format!("a{number}.b{number}.flood.example"),
                format!("a{}.deep.er.test", number / 2),
                "www.example".into(),
            ] {
                server.ask(&name, RecordType::A);
            }
        }
    });
    let floods =
        top["floods"].as_array().unwrap().iter().map(|it| json!([it["name"], it["queries"]]));
    assert_eq!(Value::from_iter(floods), json!([["*.flood.example", 60], ["*.deep.er.test", 30]]));
}

#[test]
fn tail_shows_answers_and_explain_sets_the_cached_one_beside_a_live_one() {
    let (server, upstream) = start();
    let tail = watch(&server, "tail --json --answers");
    ["www.example", "absent.example"].iter().for_each(|name| drop(server.ask(name, RecordType::A)));
    let answers = lines(&tail, 2).into_iter().map(|it| it["answer"].clone());
    assert_eq!(Value::from_iter(answers), json!([["A 192.0.2.80"], []]));

    upstream.set_script(|it| it.send(&it.address_reply([192, 0, 2, 81].into(), 60)));
    let text = run(&mut subcommand(&server, "explain --live www.example"));
    let from = upstream.address;
    for part in [
        "IN A 192.0.2.80",
        &format!("upstream {from} said so"),
        &format!("live    NOERROR from {from}"),
        "60 IN A 192.0.2.81",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert_eq!(server.addresses("www.example"), ["192.0.2.80"]);
}
