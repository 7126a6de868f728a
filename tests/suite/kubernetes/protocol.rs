//! Replies that a real API server will not give on demand.

use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testbed::dns::{RecordType, ResponseCode};
use testbed::wait::PATIENCE;

use super::fixture::*;
use super::peers::read_head;
use crate::log_text::WARNING;

const LIST: &str = "%28kubernetes%29&limit=500";

/// Plays an empty kube-system itself, and hands over every other request.
fn start_server() -> (String, Receiver<(String, TcpStream)>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        let mut open_watches = Vec::new();
        for stream in listener.incoming().flatten() {
            let head = read_head(&mut BufReader::new(&stream)).unwrap();
            if !head.contains("kube-system") {
                let _ = sender.send((head, stream));
            } else if head.contains("watch=true") {
                reply(&stream, 200, &[]);
                open_watches.push(stream);
            } else {
                reply(
                    stream,
                    200,
                    &[json!({ "metadata": { "resourceVersion": "1" }, "items": [] })],
                );
            }
        }
    });
    (url, requests)
}

/// The next request, which must have `query` at the end of its URL.
#[track_caller]
fn expect(requests: &Receiver<(String, TcpStream)>, query: &str) -> TcpStream {
    let (head, stream) = requests.recv_timeout(PATIENCE).unwrap();
    assert!(head.contains(&format!("{query} HTTP/1.1")), "{head}");
    assert!(!head.contains("s3cret"), "a token was sent in the clear");
    stream
}

fn reply(mut stream: impl Write, status: u16, lines: &[Value]) {
    let body: String = lines.iter().map(|line| format!("{line}\n")).collect();
    write!(stream, "HTTP/1.1 {status} \r\nConnection: close\r\n\r\n{body}").unwrap();
}

fn list(version: &str, address: &str) -> Value {
    let labels = json!({ "kubernetes.io/service-name": "kubernetes" });
    let metadata = json!({ "namespace": "default", "name": "kubernetes", "labels": labels });
    let slice = json!({ "metadata": metadata, "endpoints": [ready(address)] });
    json!({ "metadata": { "resourceVersion": version }, "items": [slice] })
}

#[test]
fn a_watch_resumes_from_its_bookmark_and_lists_again_when_it_cannot() {
    let (url, requests) = start_server();
    let kubeconfig = kubeconfig_without_cluster(&url, json!({ "token": "s3cret" }));
    let sidecar = serve(site_with(&kubeconfig), NAMED);
    let gone = json!({ "kind": "Status", "code": 410, "message": "too old resource version" });
    let bookmark = json!({ "type": "BOOKMARK", "object": {
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": { "resourceVersion": "2" },
    }});

    reply(expect(&requests, LIST), 200, &[list("1", "192.0.2.1")]);
    reply(expect(&requests, "resourceVersion=1"), 200, &[bookmark]);
    reply(expect(&requests, "resourceVersion=2"), 410, std::slice::from_ref(&gone));
    reply(expect(&requests, LIST), 200, &[list("3", "192.0.2.3")]);
    reply(
        expect(&requests, "resourceVersion=3"),
        200,
        &[json!({ "type": "ERROR", "object": gone })],
    );
    reply(expect(&requests, LIST), 200, &[list("4", "192.0.2.4")]);
    let watch = expect(&requests, "resourceVersion=4");
    assert_not_logged(&sidecar, &[WARNING]);

    reply(watch, 200, &[json!("not an event")]);
    sidecar.process.wait_for_log("the reply is not the expected JSON");
    assert_eq!(sidecar.addresses(API), ["192.0.2.4"]);
    expect(&requests, LIST);
}

#[test]
fn a_watch_waits_as_it_is_told_and_resumes_without_a_list() {
    let (url, requests) = start_server();
    let sidecar = serve(site_with(&kubeconfig_without_cluster(&url, json!({}))), NAMED);
    reply(expect(&requests, LIST), 200, &[list("1", API_ADDRESS)]);

    let mut watch = expect(&requests, "resourceVersion=1");
    let refused = Instant::now();
    write!(watch, "HTTP/1.1 429 \r\nRetry-After: 3\r\nConnection: close\r\n\r\n").unwrap();
    drop(watch);
    let mut watch = expect(&requests, "resourceVersion=1");
    assert!(refused.elapsed() >= Duration::from_secs(3));
    sidecar.process.wait_for_log("429 Too Many Requests");

    write!(watch, "HTTP/1.1 200 \r\nTransfer-Encoding: chunked\r\n\r\n9\r\n{{\"ty").unwrap();
    drop(watch);
    sidecar.process.wait_for_log("the connection broke");
    reply(expect(&requests, "resourceVersion=1"), 503, &[]);
    let (head, watch) = requests.recv_timeout(PATIENCE).unwrap();
    reply(&watch, 200, &[]);
    assert_serves_api(&sidecar);

    // Without HTTP/2's pings, only a renewal can show that the connection lives.
    let seconds = head.split_once("timeoutSeconds=").unwrap().1.split_once('&').unwrap().0;
    assert!((30..=40).contains(&seconds.parse().unwrap()), "{head}");
}

#[test]
fn another_server_is_listed_and_an_endless_event_is_refused() {
    let [(old, old_requests), (new, requests)] = [(); 2].map(|()| start_server());
    let sidecar = serve(site_with(&kubeconfig_without_cluster(&old, json!({}))), NAMED);
    reply(expect(&old_requests, LIST), 200, &[list("7", "192.0.2.7")]);
    let watch = expect(&old_requests, "resourceVersion=7");
    sidecar.site.files.replace("kubeconfig", kubeconfig_without_cluster(&new, json!({})));
    reply(watch, 200, &[]);
    reply(expect(&requests, "resourceVersion=7"), 200, &[]);
    reply(expect(&requests, LIST), 200, &[list("1", API_ADDRESS)]);

    let mut watch = expect(&requests, "resourceVersion=1");
    reply(&watch, 200, &[]);
    let _ = watch.write_all(&vec![b' '; 33 << 20]);
    sidecar.process.wait_for_log("the reply is larger than 32 MiB");
    assert_eq!(sidecar.addresses(API), [API_ADDRESS]);
}

#[test]
fn a_passing_refusal_of_discovery_does_not_make_the_api_name_absent() {
    let (url, requests) = start_server();
    let sidecar = serve(site_with(&kubeconfig_without_cluster(&url, json!({}))), ENDPOINTS);
    let (mut refusals, mut open_watches) = (0, Vec::new());
    loop {
        let (head, stream) = requests.recv_timeout(PATIENCE).unwrap();
        if head.contains("watch=true") {
            reply(&stream, 200, &[]);
            open_watches.push(stream);
        } else if head.contains("endpointslices") {
            reply(stream, 200, &[list("1", API_ADDRESS)]);
        } else if refusals < 2 {
            refusals += usize::from(!open_watches.is_empty());
            reply(stream, 403, &[]);
        } else {
            let code = sidecar.rcode(API, RecordType::A);
            assert_eq!(code, ResponseCode::ServFail);
            reply(stream, 200, &[json!({ "issuer": format!("https://{API}") })]);
            break;
        }
    }
    assert_serves_api(&sidecar);
}

#[test]
fn another_cluster_at_the_same_host_is_listed() {
    let (url, requests) = start_server();
    let kubeconfig =
        |cluster| kubeconfig_without_cluster(&format!("{url}/clusters/{cluster}"), json!({}));
    let sidecar = serve(site_with(&kubeconfig("a")), NAMED);
    reply(expect(&requests, LIST), 200, &[list("7", "192.0.2.7")]);
    let watch = expect(&requests, "resourceVersion=7");
    sidecar.site.files.replace("kubeconfig", kubeconfig("b"));
    reply(watch, 200, &[]);
    reply(expect(&requests, "resourceVersion=7"), 200, &[]);
    reply(expect(&requests, LIST), 200, &[list("1", API_ADDRESS)]);
    sidecar.wait_for_addresses(API, &[API_ADDRESS]);
}

#[test]
fn text_in_a_kubeconfig_may_look_like_a_number_or_a_boolean() {
    for (name, user) in [
        ("2024", "{ token: 123456 }"),
        ("no", "{ exec: { command: x, args: [--port, 8000], env: [{ name: A, value: true }] } }"),
        ("12e4567", "{}"),
        ("plain", "{ exec: { command: x, env: [{ name: A, value: null }] } }"),
    ] {
        let (url, requests) = start_server();
        let kubeconfig = format!(
            "current-context: {name}\nclusters: [{{ name: {name}, cluster: {{ server: '{url}' }} }}]\n\
             contexts: [{{ name: {name}, context: {{ cluster: {name} }} }}]\nusers: [{{ name: u, user: {user} }}]"
        );
        let _sidecar = serve(site_with(&kubeconfig), NAMED);
        expect(&requests, LIST);
    }
}
