//! Finding an address at which a server answers.
//!
//! Whatever address is dialled, the certificate is checked against the configured name.

use std::collections::VecDeque;
use std::error::Error;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use hyper::Uri;
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, MaybeHttpsStream,
};
use hyper_util::client::legacy::connect::HttpConnector;
use kube::Config;
use parking_lot::Mutex;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::lookup_host;
use tokio::time::{sleep, timeout};
use tower::{BoxError, Service, service_fn};
use tracing::info;

use super::proxy::{self, Connector, Socket};
use super::url::{host, origin, port};
use crate::crypto::{self, ClientIdentity, TlsError, Trust};

/// The timeout for a name lookup, or for one address's TCP and TLS handshakes.
const DEADLINE: Duration = Duration::from_secs(10);
/// The Happy Eyeballs delay: how long an attempt runs alone before the next one starts (RFC 8305 section 5).
const HEAD_START: Duration = Duration::from_secs(1);

pub type Stream = MaybeHttpsStream<Socket>;

#[derive(Default)]
pub struct Hints {
    /// The addresses that the local sources have for the API server's name.
    pub local: Vec<IpAddr>,
    /// Where else the API server may be.
    pub fallbacks: Vec<SocketAddr>,
    /// An address that failed a request, and so is tried last.
    pub suspect: Option<SocketAddr>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Attempt {
    Dial(SocketAddr),
    Fallback(SocketAddr),
    /// Ask the system's resolver.
    Resolve,
}

impl Attempt {
    fn address(self) -> Option<SocketAddr> {
        match self {
            Self::Dial(address) | Self::Fallback(address) => Some(address),
            Self::Resolve => None,
        }
    }
}

enum Progress {
    Connected(Box<Stream>, Attempt),
    Resolved(Vec<SocketAddr>),
}

pub struct Dialer {
    url: Uri,
    proxy: Option<Uri>,
    name: ServerName<'static>,
    tls: Arc<ClientConfig>,
    connector: Connector,
    hints: Hints,
    /// The address of the latest connection. It is unknown behind a proxy.
    peer: Mutex<Option<SocketAddr>>,
}

impl Dialer {
    /// Blocks if it has to read the system's CA bundle.
    pub fn new(
        config: &Config,
        identity: Option<ClientIdentity>,
        mut hints: Hints,
    ) -> Result<Self, String> {
        let (url, proxy) = (config.cluster_url.clone(), config.proxy_url.clone());
        let name = config.tls_server_name.as_deref().unwrap_or(host(&url)).to_owned();
        let name = name.clone().try_into().map_err(|_| format!("{name:?} is not a host name"))?;
        let uses_tls = |url: &Uri| url.scheme_str() == Some("https");
        // An old address may belong to another host by now, and only a verified certificate would show that.
        if config.accept_invalid_certs || !uses_tls(&url) {
            hints.fallbacks.clear();
        }
        let needs_trust = uses_tls(&url) || proxy.as_ref().is_some_and(uses_tls);
        let trust = match config.root_cert.clone() {
            _ if config.accept_invalid_certs || !needs_trust => Trust::Anyone,
            Some(bundle) => Trust::Certificates(bundle.into_iter().map(Into::into).collect()),
            None => Trust::System,
        };
        let mut tls = crypto::client_config(trust, identity).map_err(|error| match error {
            TlsError::NoAuthority => format!("{error}; name one with `certificate-authority`"),
            _ => error.to_string(),
        })?;

        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // TCP keepalives detect a vanished host sooner than the read timeout does.
        tcp.set_keepalive(Some(Duration::from_secs(10)));
        tcp.set_keepalive_interval(Some(Duration::from_secs(3)));
        tcp.set_keepalive_retries(Some(3));
        let by_url = Arc::new(DefaultServerNameResolver::default());
        let connector = HttpsConnector::new(tcp, tls.clone(), false, by_url);
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self { url, proxy, name, tls: tls.into(), connector, hints, peer: Mutex::default() })
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        *self.peer.lock()
    }

    /// Races whole TLS connections, so that an address with the wrong certificate loses.
    pub async fn connect(self: Arc<Self>) -> Result<Stream, BoxError> {
        if let Some(proxy) = &self.proxy {
            let tunnel = async {
                self.secure(proxy::connect(proxy, &self.url, self.connector.clone()).await?).await
            };
            let blame = |cause| format!("through the proxy {}: {cause}", origin(proxy)).into();
            return within_deadline(tunnel).await.map_err(blame);
        }
        let suspect = self.hints.suspect;
        let mut steps = plan(host(&self.url), port(&self.url), &self.hints);
        let mut started = Vec::new();
        let mut running = FuturesUnordered::new();
        let mut failures = Vec::new();
        loop {
            steps.retain(|step| step.address().is_none_or(|address| !started.contains(&address)));
            steps.make_contiguous().sort_by_key(|it| suspect.is_some() && it.address() == suspect);
            if let Some(step) = steps.pop_front() {
                started.extend(step.address());
                running.push(self.attempt(step));
            }
            let outcome = tokio::select! {
                outcome = running.next() => outcome,
                () = sleep(HEAD_START), if !steps.is_empty() => continue,
            };
            match outcome {
                Some(Ok(Progress::Connected(stream, step))) => {
                    if let Attempt::Fallback(peer) = step {
                        info!(
                            "reached the API server {} at its endpoint {peer}",
                            origin(&self.url)
                        );
                    }
                    *self.peer.lock() = step.address();
                    return Ok(*stream);
                }
                Some(Ok(Progress::Resolved(addresses))) => {
                    steps = addresses.into_iter().map(Attempt::Dial).chain(steps).collect();
                }
                Some(Err(failure)) => failures.push(failure),
                None => {
                    // In a fixed order, so that the same outage reads the same and is logged once.
                    failures.sort();
                    return Err(failures.join(", ").into());
                }
            }
        }
    }

    async fn attempt(&self, step: Attempt) -> Result<Progress, String> {
        let Some(address) = step.address() else {
            let (host, port) = (host(&self.url), port(&self.url));
            let lookup = within_deadline(async { Ok(lookup_host((host, port)).await?.collect()) });
            return lookup
                .await
                .map(Progress::Resolved)
                .map_err(|cause| format!("{host}: {cause}"));
        };
        let dial = async {
            let socket = self.connector.clone().call(format!("http://{address}").parse()?);
            self.secure(socket.await?).await
        };
        let stream = within_deadline(dial).await.map_err(|cause| format!("{address}: {cause}"))?;
        Ok(Progress::Connected(stream.into(), step))
    }

    /// Adds TLS, if the server's URL asks for it.
    fn secure(&self, socket: Socket) -> BoxFuture<'static, Result<Stream, BoxError>> {
        let mut socket = Some(socket);
        let connected = service_fn(move |_| std::future::ready(socket.take().ok_or("used twice")));
        let name = Arc::new(FixedServerNameResolver::new(self.name.clone()));
        HttpsConnector::new(connected, self.tls.clone(), false, name).call(self.url.clone())
    }
}

/// Orders the attempts. The system's resolver may well be this process, so for a local name it comes last.
fn plan(host: &str, port: u16, hints: &Hints) -> VecDeque<Attempt> {
    let dial = |address: IpAddr| Attempt::Dial((address, port).into());
    let fallbacks = hints.fallbacks.iter().copied().map(Attempt::Fallback);
    match host.parse() {
        Ok(address) => [dial(address)].into_iter().chain(fallbacks).collect(),
        Err(_) if hints.local.is_empty() => {
            [Attempt::Resolve].into_iter().chain(fallbacks).collect()
        }
        Err(_) => hints
            .local
            .iter()
            .copied()
            .map(dial)
            .chain(fallbacks)
            .chain([Attempt::Resolve])
            .collect(),
    }
}

async fn within_deadline<T>(work: impl Future<Output = Result<T, BoxError>>) -> Result<T, String> {
    match timeout(DEADLINE, work).await {
        Ok(result) => result.map_err(|error| root_cause(&*error)),
        Err(_) => Err(format!("nothing within {DEADLINE:?}")),
    }
}

/// The I/O error behind `error`, if there is one.
pub fn io_kind(error: &(dyn Error + 'static)) -> Option<io::ErrorKind> {
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    let io_errors = causes.filter_map(|cause| {
        cause.downcast_ref().or_else(|| cause.downcast_ref::<h2::Error>()?.get_io())
    });
    io_errors.last().map(io::Error::kind)
}

pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    // rustls explains a peer's crash with a link to its manual, and hyper with its parser's state.
    if io_kind(error) == Some(io::ErrorKind::UnexpectedEof) {
        return "closed by the peer".into();
    }
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    causes.last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_resolver_comes_last_for_a_name_that_we_serve() {
        let [own, learnt] = ["192.0.2.1:443", "192.0.2.2:6443"].map(|text| text.parse().unwrap());
        let (dial, fallback) = (Attempt::Dial(own), Attempt::Fallback(learnt));
        let mut hints = Hints { fallbacks: vec![learnt], ..Hints::default() };
        assert_eq!(plan("192.0.2.1", 443, &hints), [dial, fallback]);
        assert_eq!(plan("api.example", 443, &hints), [Attempt::Resolve, fallback]);
        hints.local.push(own.ip());
        assert_eq!(plan("api.example", 443, &hints), [dial, fallback, Attempt::Resolve]);
    }
}
