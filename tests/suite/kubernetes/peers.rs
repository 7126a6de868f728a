//! What stands between us and the API server: a relay that can fail, and a token server.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use testbed::pki::Authority;

/// A load balancer, or an HTTP or SOCKS proxy, in front of one server.
#[derive(Default)]
pub struct Relay {
    pub address: String,
    /// How often a client has sent something.
    pub sends: AtomicUsize,
    /// Swallows everything, and closes nothing.
    pub silent: AtomicBool,
    /// The head of each `CONNECT` request.
    pub tunnels: Mutex<Vec<String>>,
    clients: Mutex<Vec<TcpStream>>,
}

impl Relay {
    pub fn start(server: SocketAddr) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let relay = Arc::new(Self { address, ..Self::default() });
        let shared = relay.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let relay = shared.clone();
                thread::spawn(move || relay.serve(&client, server));
            }
        });
        relay
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    pub fn connections(&self) -> usize {
        self.clients.lock().len()
    }

    pub fn cut(&self) {
        for client in self.clients.lock().iter() {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    fn serve(&self, mut client: &TcpStream, server: SocketAddr) -> io::Result<()> {
        self.clients.lock().push(client.try_clone()?);
        let mut first = [0];
        client.peek(&mut first)?;
        if first == [5] {
            // The greeting, and then the request, whose target does not matter.
            for reply in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
                let _ = client.read(&mut [0; 512])?;
                client.write_all(reply)?;
            }
        } else if first == *b"C" {
            self.tunnels.lock().push(read_head(&mut BufReader::new(client))?);
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        }
        let server = TcpStream::connect(server)?;
        thread::scope(|threads| {
            threads.spawn(|| self.pump(&server, client, &AtomicUsize::new(0)));
            self.pump(client, &server, &self.sends);
        });
        Ok(())
    }

    fn pump(&self, mut from: &TcpStream, mut to: &TcpStream, count: &AtomicUsize) {
        let mut buffer = [0; 16_384];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            count.fetch_add(1, SeqCst);
            if !self.silent.load(SeqCst) {
                let _ = to.write_all(&buffer[..length]);
            }
        }
        if !self.silent.load(SeqCst) {
            let _ = to.shutdown(Shutdown::Both);
        }
    }
}

pub fn read_head(stream: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while stream.read_line(&mut head)? > 2 {}
    Ok(head)
}

/// Also gives the URL.
fn listen_over_tls(authority: &Authority) -> (TcpListener, Arc<ServerConfig>, String) {
    let identity = authority.server(&["127.0.0.1"]);
    let certificate = CertificateDer::from_pem_slice(identity.certificate.as_bytes()).unwrap();
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).unwrap();
    let config = ServerConfig::builder_with_provider(sidecar_dns::internals::provider().clone());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![certificate], key).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    (listener, config, url)
}

/// Puts TLS in front of the proxy at `address`, and gives its URL.
pub fn tls_proxy(authority: &Authority, address: &str) -> String {
    let (listener, config, url) = listen_over_tls(authority);
    let (acceptor, address) = (tokio_rustls::TlsAcceptor::from(config), address.to_owned());
    listener.set_nonblocking(true).unwrap();
    let serve = async move {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        while let Ok((client, _)) = listener.accept().await {
            let (client, proxy) =
                (acceptor.accept(client), tokio::net::TcpStream::connect(address.clone()));
            tokio::spawn(async {
                tokio::io::copy_bidirectional(&mut client.await?, &mut proxy.await?).await
            });
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    thread::spawn(move || runtime.block_on(serve));
    url
}

pub type Form = HashMap<String, String>;

/// An OAuth server over TLS, whose script turns a form into tokens or into an `error`. It takes a
/// client's secret in the form alone. Gives its URL, which is the issuer and the token endpoint.
pub fn token_server(
    authority: &Authority,
    script: impl Fn(&Form) -> Value + Send + 'static,
) -> String {
    let (listener, config, url) = listen_over_tls(authority);
    let discovery = json!({ "token_endpoint": url });

    let serve = move |socket| -> io::Result<()> {
        let connection = ServerConnection::new(config.clone()).unwrap();
        let mut stream = BufReader::new(StreamOwned::new(connection, socket));
        let head = read_head(&mut stream)?.to_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body)?;
        let reply = if head.starts_with("get /.well-known/openid-configuration ") {
            discovery.clone()
        } else if head.contains("authorization:") {
            json!({ "error": "invalid_client" })
        } else {
            script(&form_urlencoded::parse(&body).into_owned().collect())
        };
        let status = if reply["error"].is_null() { "200 OK" } else { "400 Bad Request" };
        let reply = reply.to_string();
        let length = reply.len();
        write!(stream.get_mut(), "HTTP/1.1 {status}\r\nContent-Length: {length}\r\n\r\n{reply}")
    };
    thread::spawn(move || listener.incoming().flatten().for_each(|socket| drop(serve(socket))));
    url
}
