//! One request over verified TLS.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::http::Response;
use crate::wait::PATIENCE;

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, which no test needs")]
pub(crate) fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    /// The name that the server's certificate must carry.
    pub host: String,
    /// The trusted certificate, as PEM.
    pub authority: String,
    pub token: String,
}

impl Client {
    /// `body` is JSON; for `PATCH` it is a merge patch.
    pub fn request(&self, method: &str, path: &str, body: &str) -> io::Result<Response> {
        let Self { host, token, .. } = self;
        let socket = TcpStream::connect_timeout(&self.address, PATIENCE)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_nodelay(true)?;
        let mut stream = StreamOwned::new(self.connection(), socket);
        let format = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: {host}\r\nAuthorization: Bearer {token}\r\n\
             Content-Type: application/{format}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes())?;
        let mut text = String::new();
        stream.read_to_string(&mut text)?;
        Response::parse(&text)
    }

    fn connection(&self) -> ClientConnection {
        let authority = CertificateDer::from_pem_slice(self.authority.as_bytes());
        let mut roots = RootCertStore::empty();
        roots.add(authority.expect("a PEM certificate")).expect("a usable certificate");
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("a TLS version")
            .with_root_certificates(roots)
            .with_no_client_auth();
        let host = ServerName::try_from(self.host.clone()).expect("a valid host");
        ClientConnection::new(Arc::new(config), host).expect("start TLS")
    }
}
