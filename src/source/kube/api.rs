//! What lies under kube's client: logging in for each request, and keeping or dropping connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::RETRY_AFTER;
use hyper::{Request, Response, StatusCode, Uri};
use kube::client::{Body, ConfigExt};
use kube::core::Status;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tower::{ServiceBuilder, ServiceExt};

use super::dial::{self, Dialler, Hints};
use super::http::{self, HttpClient, HttpError};
use super::login::{Access, Login, LoginError};
use super::publisher::Publisher;
use super::{LocalNames, discovery};
use crate::wire::Name;

/// A hosts file gives no port. These are kOps's and kubeadm's.
const USUAL_PORTS: [u16; 2] = [443, 6443];
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("cannot log in to Kubernetes: {0}")]
    Login(#[from] LoginError),
    #[error("no answer from the API server {server}: {cause}")]
    Broken { server: String, cause: HttpError },
    /// `call` says who cannot do what, and where.
    #[error("{call}: {status}: {message}")]
    Refused { call: String, status: StatusCode, message: String, retry_after: Duration },
}

impl ApiError {
    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Refused { status, .. } => Some(*status),
            _ => None,
        }
    }

    pub fn retry_after(&self) -> Duration {
        match self {
            Self::Refused { retry_after, .. } => LONGEST_RETRY_AFTER.min(*retry_after),
            _ => Duration::ZERO,
        }
    }
}

/// Shared by a source's tasks, so that over HTTP/2 they share one connection.
pub struct ApiServer {
    login: Login,
    local_names: LocalNames,
    /// Knows the API server's names and endpoints, if this source watches them.
    publisher: Option<Arc<Publisher>>,
    session: tokio::sync::Mutex<Option<Arc<Session>>>,
    /// An address that accepted our connection and then failed a request.
    suspect: Mutex<Option<SocketAddr>>,
}

/// Serves new requests until one fails, or the server, its CA or our certificate changes.
struct Session {
    access: Access,
    dialler: Arc<Dialler>,
    http: HttpClient,
    has_answered: AtomicBool,
    has_failed: AtomicBool,
}

impl ApiServer {
    pub fn new(login: Login, local_names: LocalNames, publisher: Option<Arc<Publisher>>) -> Self {
        Self { login, local_names, publisher, session: None.into(), suspect: None.into() }
    }

    async fn session(self: &Arc<Self>, access: &Access) -> Result<Arc<Session>, LoginError> {
        let mut current = self.session.lock().await;
        current
            .take_if(|it| it.has_failed.load(Relaxed) || !it.access.can_share_connection(access));
        if let Some(session) = &*current {
            return Ok(session.clone());
        }
        let (server, url) = (self.clone(), access.config.cluster_url.clone());
        let dialler = Arc::new(access.dialler(move || server.hints(&url)).await?);
        let session = Session {
            access: access.clone(),
            http: HttpClient::new(dialler.clone()),
            dialler,
            has_answered: false.into(),
            has_failed: false.into(),
        };
        Ok(current.insert(session.into()).clone())
    }

    /// Reads every local record, so it may block.
    fn hints(&self, url: &Uri) -> Hints {
        let host = dial::host(url).parse::<Name>().ok();
        let local = (self.local_names)(&|name| host.as_ref().is_some_and(|it| it.view() == name));

        // While the cluster's name is unknown any cluster's will do: the certificate tells.
        let publisher = self.publisher.as_deref();
        let names = publisher.map(Publisher::apiserver_names).unwrap_or_default();
        let mut named = (self.local_names)(&|name| match &names[..] {
            [] => discovery::cluster_in(name).is_some(),
            names => names.iter().any(|it| it.view() == name),
        });
        let mut fallbacks = publisher.map(Publisher::apiserver_addresses).unwrap_or_default();
        named.retain(|&address| fallbacks.iter().all(|endpoint| endpoint.ip() != address));
        for port in [dial::port(url)].into_iter().chain(USUAL_PORTS) {
            fallbacks.extend(named.iter().map(|&address| SocketAddr::new(address, port)));
        }
        Hints { local, fallbacks, suspect: *self.suspect.lock() }
    }
}

/// One task's requests, made one after another.
pub struct Caller {
    server: Arc<ApiServer>,
    latest: Mutex<Call>,
}

#[derive(Default)]
struct Call {
    /// Such as "USER cannot list endpointslices in namespace default at URL".
    refusal: String,
    origin: String,
    cluster: ClusterIdentity,
    session: Option<Arc<Session>>,
}

/// What tells one cluster from another. Several may share a host.
#[derive(Default, Clone, PartialEq)]
pub struct ClusterIdentity {
    url: Uri,
    server_name: Option<String>,
    authorities: Option<Vec<Vec<u8>>>,
}

impl Caller {
    pub fn new(server: Arc<ApiServer>) -> Self {
        Self { server, latest: Mutex::default() }
    }

    /// The server of the latest request.
    fn origin(&self) -> String {
        self.latest.lock().origin.clone()
    }

    pub fn cluster(&self) -> ClusterIdentity {
        self.latest.lock().cluster.clone()
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &'static str) -> Result<T, ApiError> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = Uri::from_static(path);
        let response = self.send(request, &format!("get {path}")).await?;
        http::read_json(response.into_body()).await.map_err(|cause| self.broken(cause))
    }

    /// A successful response. `action` is what RBAC must allow.
    pub async fn send(
        &self,
        request: Request<Body>,
        action: &str,
    ) -> Result<Response<Incoming>, ApiError> {
        let access = self.server.login.access().await?;
        let session = self.server.session(&access).await?;
        let origin = http::origin(&access.config.cluster_url);
        let refusal = format!("{} cannot {action} at {origin}", access.identity);
        let cluster = ClusterIdentity {
            url: access.config.cluster_url.clone(),
            server_name: access.config.tls_server_name.clone(),
            authorities: access.config.root_cert.clone(),
        };
        *self.latest.lock() = Call { refusal, origin, cluster, session: Some(session.clone()) };

        let headers = access.config.extra_headers_layer();
        let invalid = |error| LoginError::Settings(format!("cannot impersonate: {error}"));
        let service = ServiceBuilder::new()
            .layer(access.config.base_uri_layer())
            .layer(headers.map_err(invalid)?)
            .service_fn(|request| session.http.send(request));
        let response = service.oneshot(request).await.map_err(|cause| self.broken(cause))?;
        session.has_answered.store(true, Relaxed);
        let code = response.status();
        if code.is_success() {
            return Ok(response);
        }
        if code == StatusCode::UNAUTHORIZED {
            access.reject();
        }
        let retry_after = response.headers().get(RETRY_AFTER);
        let retry_after = retry_after.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        let status: Status = http::read_json(response.into_body()).await.unwrap_or_default();
        Err(self.refused(status.with_code(code.as_u16()), retry_after))
    }

    /// The error for a request that got no usable answer.
    pub fn broken(&self, cause: HttpError) -> ApiError {
        // Load balancers and restarts end sound connections all the time.
        let is_lost = matches!(cause, HttpError::Lost(_));
        self.end_session(|session| !(is_lost && session.has_answered.load(Relaxed)));
        ApiError::Broken { server: self.origin(), cause }
    }

    /// The error for a request that the server refused, at once or in the middle of a watch.
    pub fn refused(&self, reply: Status, retry_after: Option<u32>) -> ApiError {
        let status = StatusCode::from_u16(reply.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        if ![StatusCode::GONE, StatusCode::TOO_MANY_REQUESTS].contains(&status) {
            self.end_session(|_| status.is_server_error());
        }
        let message = match status {
            StatusCode::UNAUTHORIZED => "the credential is wrong, expired or revoked".into(),
            _ if reply.message.is_empty() => "no reason given".into(),
            _ => reply.message.chars().take(500).collect(),
        };
        let seconds = retry_after.or(reply.details.map(|details| details.retry_after_seconds));
        let retry_after = Duration::from_secs(seconds.unwrap_or(0).into());
        ApiError::Refused { call: self.latest.lock().refusal.clone(), status, message, retry_after }
    }

    /// The next request dials again, and prefers another address if this one may be at fault.
    fn end_session(&self, is_at_fault: impl FnOnce(&Session) -> bool) {
        let Some(session) = self.latest.lock().session.take() else { return };
        session.has_failed.store(true, Relaxed);
        if let Some(peer) = session.dialler.peer() {
            *self.server.suspect.lock() = is_at_fault(&session).then_some(peer);
        }
    }
}
