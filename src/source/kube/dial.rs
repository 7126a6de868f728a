//! Finding an address at which a server answers.
//!
//! Whatever address is dialled, the certificate is checked against the configured name.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use kube::Config;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tower::ServiceExt;

use super::http::{Connection, HttpError, origin, root_cause};
use super::{tls, unblock};

/// For a name lookup, or for one address's TCP and TLS handshakes.
const DEADLINE: Duration = Duration::from_secs(10);
/// How long an attempt has to itself before the next one starts beside it (RFC 8305 section 5).
const HEAD_START: Duration = Duration::from_secs(1);
/// Finds a vanished host sooner than the watch's own deadline does.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(10))
    .with_interval(Duration::from_secs(3))
    .with_retries(3);

#[derive(Default)]
pub struct Hints {
    /// What our own tables say of the server's name.
    pub local: Vec<IpAddr>,
    /// The API server's endpoints.
    pub learnt: Vec<SocketAddr>,
    /// To be tried last.
    pub suspect: Option<SocketAddr>,
}

pub struct Dialled {
    pub connection: Connection,
    /// Only a learnt address led here.
    pub is_detour: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Step {
    Dial(SocketAddr),
    Detour(SocketAddr),
    /// Ask the system's resolver.
    Resolve,
}

impl Step {
    fn address(self) -> Option<SocketAddr> {
        match self {
            Self::Dial(address) | Self::Detour(address) => Some(address),
            Self::Resolve => None,
        }
    }
}

enum Progress {
    Connected(Dialled),
    Resolved(Vec<SocketAddr>),
}

struct Server<'a> {
    url: &'a Uri,
    host: &'a str,
    port: u16,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

pub async fn connect(config: &Config, mut hints: Hints) -> Result<Dialled, HttpError> {
    let server = Server::new(config).await?;
    if let Some(proxy) = &config.proxy_url {
        let connection = within_deadline(server.through(proxy)).await.map_err(|cause| {
            HttpError::Unreachable(vec![format!("through the proxy {}: {cause}", origin(proxy))])
        })?;
        return Ok(Dialled { connection, is_detour: false });
    }
    // An old address may be someone else's by now, and only a certificate would tell.
    if server.tls.is_none() || config.accept_invalid_certs {
        hints.learnt.clear();
    }

    let mut steps = plan(server.host, server.port, &hints);
    let mut started = Vec::new();
    let mut running = FuturesUnordered::new();
    let mut failures = Vec::new();
    loop {
        steps.retain(|step| step.address().is_none_or(|address| !started.contains(&address)));
        let is_suspect = |step: &Step| hints.suspect.is_some() && step.address() == hints.suspect;
        steps.make_contiguous().sort_by_key(is_suspect);
        if let Some(step) = steps.pop_front() {
            started.extend(step.address());
            running.push(server.attempt(step));
        }
        let outcome = tokio::select! {
            outcome = running.next() => outcome,
            () = sleep(HEAD_START), if !steps.is_empty() => continue,
        };
        match outcome {
            Some(Ok(Progress::Connected(dialled))) => return Ok(dialled),
            Some(Ok(Progress::Resolved(addresses))) => {
                steps = addresses.into_iter().map(Step::Dial).chain(steps).collect();
            }
            Some(Err(failure)) => failures.push(failure),
            None => {
                // In a fixed order, so that the same outage reads the same and is logged once.
                failures.sort();
                return Err(HttpError::Unreachable(failures));
            }
        }
    }
}

/// The system's resolver may well be this process, so it comes last for a name that we serve.
fn plan(host: &str, port: u16, hints: &Hints) -> VecDeque<Step> {
    let dial = |address: IpAddr| Step::Dial((address, port).into());
    let detours = hints.learnt.iter().copied().map(Step::Detour);
    match host.parse() {
        Ok(address) => [dial(address)].into_iter().chain(detours).collect(),
        Err(_) if hints.local.is_empty() => [Step::Resolve].into_iter().chain(detours).collect(),
        Err(_) => {
            hints.local.iter().copied().map(dial).chain(detours).chain([Step::Resolve]).collect()
        }
    }
}

impl<'a> Server<'a> {
    async fn new(config: &'a Config) -> Result<Self, HttpError> {
        let url = &config.cluster_url;
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        if url.scheme_str() == Some("http") {
            return Ok(Self { url, host, port: url.port_u16().unwrap_or(80), tls: None });
        }
        let name =
            config.tls_server_name.as_deref().filter(|name| !name.is_empty()).unwrap_or(host);
        let name = ServerName::try_from(name.to_owned())
            .map_err(|_| HttpError::Settings(format!("{name:?} is not a host name")))?;
        let config = config.clone();
        let tls = timeout(DEADLINE, unblock(move || tls::connector(&config))).await;
        let tls = tls.map_err(|_| HttpError::Settings("reading the CA bundle hangs".into()))??;
        Ok(Self { url, host, port: url.port_u16().unwrap_or(443), tls: Some((tls, name)) })
    }

    async fn attempt(&self, step: Step) -> Result<Progress, String> {
        let Some(address) = step.address() else {
            let lookup = async { Ok(lookup_host((self.host, self.port)).await?.collect()) };
            let addresses = within_deadline(lookup).await;
            return addresses
                .map(Progress::Resolved)
                .map_err(|cause| format!("{}: {cause}", self.host));
        };
        let dial = async { self.greet(TcpStream::connect(address).await?, Some(address)).await };
        let connection =
            within_deadline(dial).await.map_err(|cause| format!("{address}: {cause}"))?;
        Ok(Progress::Connected(Dialled { connection, is_detour: step == Step::Detour(address) }))
    }

    async fn through(&self, proxy: &Uri) -> Result<Connection, tower::BoxError> {
        let proxy = Matcher::builder().all(proxy.to_string()).build().intercept(self.url);
        let proxy = proxy.filter(|proxy| proxy.uri().scheme_str() == Some("http"));
        let proxy = proxy.ok_or("only http:// proxies are supported")?;
        let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
        if let Some(password) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(password.clone());
        }
        let target = format!("https://{}:{}", self.url.host().unwrap_or_default(), self.port);
        self.greet(tunnel.oneshot(target.parse()?).await?.into_inner(), None).await
    }

    async fn greet(
        &self,
        stream: TcpStream,
        peer: Option<SocketAddr>,
    ) -> Result<Connection, tower::BoxError> {
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        Ok(match &self.tls {
            Some((tls, name)) => {
                Connection::over(tls.connect(name.clone(), stream).await?, self.url, peer).await?
            }
            None => Connection::over(stream, self.url, peer).await?,
        })
    }
}

async fn within_deadline<T>(
    work: impl Future<Output = Result<T, tower::BoxError>>,
) -> Result<T, String> {
    match timeout(DEADLINE, work).await {
        Ok(result) => result.map_err(|error| root_cause(&*error)),
        Err(_) => Err(format!("nothing within {DEADLINE:?}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_resolver_comes_last_for_a_name_that_we_serve() {
        let [own, learnt] = ["192.0.2.1:443", "192.0.2.2:6443"].map(|text| text.parse().unwrap());
        let (dial, detour) = (Step::Dial(own), Step::Detour(learnt));
        let mut hints = Hints { learnt: vec![learnt], ..Hints::default() };
        assert_eq!(plan("192.0.2.1", 443, &hints), [dial, detour]);
        assert_eq!(plan("api.example", 443, &hints), [Step::Resolve, detour]);
        hints.local.push(own.ip());
        assert_eq!(plan("api.example", 443, &hints), [dial, detour, Step::Resolve]);
    }
}
