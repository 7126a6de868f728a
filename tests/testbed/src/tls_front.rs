//! Ends TLS in front of a TCP server, and passes on each close.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection};

use crate::net::unique_address;
use crate::pki::Identity;

/// Listens for as long as this process lives. Each handshake begins after `delay`.
pub fn start(backend: SocketAddr, identity: &Identity, delay: Duration) -> SocketAddr {
    let chain = CertificateDer::from_pem_slice(identity.certificate.as_bytes());
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes());
    let config = ServerConfig::builder_with_provider(crate::https::provider())
        .with_safe_default_protocol_versions()
        .expect("a TLS version")
        .with_no_client_auth()
        .with_single_cert(vec![chain.expect("a PEM certificate")], key.expect("a PEM key"));
    let (config, address) = (Arc::new(config.expect("a usable identity")), unique_address());
    let listener = TcpListener::bind(address).expect("bind TCP");
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let tls = ServerConnection::new(config.clone()).expect("start TLS");
            thread::spawn(move || {
                thread::sleep(delay);
                match TcpStream::connect(backend) {
                    Ok(backend) => relay(&client, &Mutex::new(tls), &backend),
                    // Or else a client that tries again at once would take the whole machine.
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            });
        }
    });
    address
}

fn relay(client: &TcpStream, tls: &Mutex<ServerConnection>, mut backend: &TcpStream) {
    let flush = |tls: &mut ServerConnection| {
        while tls.wants_write() {
            tls.write_tls(&mut &*client)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        scope.spawn(move || {
            pump(backend, client, |plain| {
                let tls = &mut *tls.lock().unwrap();
                tls.writer().write_all(plain)?;
                flush(tls)
            });
        });
        pump(client, backend, |mut sealed| {
            let (tls, mut plain) = (&mut *tls.lock().unwrap(), Vec::new());
            while !sealed.is_empty() && tls.read_tls(&mut sealed)? > 0 {
                tls.process_new_packets().map_err(io::Error::other)?;
            }
            // This ends in an error once nothing more can be read.
            let _ = tls.reader().read_to_end(&mut plain);
            flush(tls).and_then(|()| backend.write_all(&plain))
        });
    });
}

fn pump(mut from: &TcpStream, to: &TcpStream, mut pass: impl FnMut(&[u8]) -> io::Result<()>) {
    let mut buffer = [0; 4096];
    while let Ok(length @ 1..) = from.read(&mut buffer)
        && pass(&buffer[..length]).is_ok()
    {}
    let _ = to.shutdown(Shutdown::Both);
}
