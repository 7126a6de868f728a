//! The layer under kube's client, which authenticates each request and decides when to keep or drop a connection.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::RETRY_AFTER;
use hyper::{Request, Response, StatusCode, Uri, Version};
use kube::client::{Body, ConfigExt};
use kube::core::{NamespaceResourceScope, Status};
use kube::{Api, Client, Resource};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tower::{ServiceBuilder, ServiceExt, service_fn};

use super::dial::{Dialer, Hints};
use super::http::{self, HttpClient, HttpError};
use super::login::{ApiAccess, Kubeconfig, Login, LoginError};
use super::names::cluster_in;
use super::url;
use crate::wire::{Name, NameRef};

/// The API server's ports under kOps and kubeadm. They are guessed because a hosts file gives no port.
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

    /// Whether no event can have been lost, and the same watch is worth asking for again.
    pub(super) fn can_resume(&self) -> bool {
        match self {
            Self::Login(_) => true,
            Self::Broken { cause, .. } => {
                !matches!(cause, HttpError::Malformed(_) | HttpError::TooLarge)
            }
            // 504 is how the server refuses a resource version from the future.
            Self::Refused { status, .. } => matches!(status.as_u16(), 429 | 502 | 503),
        }
    }

    /// Whether a retry is unlikely to help: the failure is not about authentication, load or the connection.
    pub fn is_final(&self) -> bool {
        match self {
            Self::Login(_) => false,
            Self::Broken { cause, .. } => matches!(cause, HttpError::Malformed(_)),
            Self::Refused { status, .. } => !matches!(status.as_u16(), 401 | 429 | 500..),
        }
    }
}

/// Returns the addresses of the local names that pass a test, so that reaching the API server never takes a DNS query
/// to this server. It should return every source's addresses, not only those of the source that wins: when all
/// remembered endpoints are gone, the hosts file is the way back.
pub type LocalNames = Arc<dyn Fn(&dyn Fn(NameRef<'_>) -> bool) -> Vec<IpAddr> + Send + Sync>;

/// A source that watches the API server's own endpoints.
pub trait KnownEndpoints: Send + Sync {
    fn names(&self) -> Vec<Name>;
    fn addresses(&self) -> Vec<SocketAddr>;
}

/// The client of one cluster. All its watches share it, so that over HTTP/2 they share one connection.
pub struct ApiServer {
    login: Login,
    local_names: LocalNames,
    known: Mutex<Vec<Weak<dyn KnownEndpoints>>>,
    session: tokio::sync::Mutex<Option<Arc<Session>>>,
    /// An address that accepted a connection and then failed a request.
    suspect: Mutex<Option<SocketAddr>>,
}

/// An HTTP client that takes new requests until one fails, or the URL, the CA or the client certificate changes.
struct Session {
    access: ApiAccess,
    dialer: Arc<Dialer>,
    http: HttpClient,
    has_answered: AtomicBool,
    has_failed: AtomicBool,
}

impl ApiServer {
    pub(super) fn new(kubeconfig: Option<Kubeconfig>, local_names: LocalNames) -> Self {
        let (known, session, suspect) = Default::default();
        Self { login: Login::new(kubeconfig), local_names, known, session, suspect }
    }

    /// Registers a source whose endpoints are tried when the configured address fails.
    pub fn learn_from(&self, source: Weak<dyn KnownEndpoints>) {
        let mut known = self.known.lock();
        known.retain(|it| it.strong_count() > 0);
        known.push(source);
    }

    async fn session(self: &Arc<Self>, access: &ApiAccess) -> Result<Arc<Session>, LoginError> {
        let mut current = self.session.lock().await;
        current
            .take_if(|it| it.has_failed.load(Relaxed) || !it.access.can_share_connection(access));
        if let Some(session) = &*current {
            return Ok(session.clone());
        }
        let (server, url) = (self.clone(), access.config.cluster_url.clone());
        let dialer = Arc::new(access.dialer(move || server.hints(&url)).await?);
        let session = Session {
            access: access.clone(),
            http: HttpClient::new(dialer.clone()),
            dialer,
            has_answered: false.into(),
            has_failed: false.into(),
        };
        Ok(current.insert(session.into()).clone())
    }

    /// Collects the addresses to dial. It scans every local record, so it may block.
    fn hints(&self, url: &Uri) -> Hints {
        let host = url::host(url).parse::<Name>().ok();
        let local = (self.local_names)(&|name| host.as_ref().is_some_and(|it| it.view() == name));

        // While the cluster's name is unknown, try any `api.internal` name: TLS verification rejects a wrong one.
        let known: Vec<_> = self.known.lock().iter().filter_map(Weak::upgrade).collect();
        let names: Vec<_> = known.iter().flat_map(|it| it.names()).collect();
        let mut named = (self.local_names)(&|name| match &names[..] {
            [] => cluster_in(name).is_some(),
            names => names.iter().any(|it| it.view() == name),
        });
        let mut fallbacks: Vec<_> = known.iter().flat_map(|it| it.addresses()).collect();
        named.retain(|&address| fallbacks.iter().all(|endpoint| endpoint.ip() != address));
        for port in [url::port(url)].into_iter().chain(USUAL_PORTS) {
            fallbacks.extend(named.iter().map(|&address| SocketAddr::new(address, port)));
        }
        Hints { local, fallbacks, suspect: *self.suspect.lock() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    List,
    Watch,
}

/// One task's requests, made one after another.
pub struct Caller {
    server: Arc<ApiServer>,
    /// If set, a 403 or 404 is expected, and does not end the connection that other watches share.
    is_optional: bool,
    latest: Mutex<Call>,
}

#[derive(Default)]
struct Call {
    /// Such as "USER cannot list endpointslices in namespace default at URL".
    refusal: String,
    origin: String,
    cluster: ClusterIdentity,
    version: Version,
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
    pub fn new(server: Arc<ApiServer>) -> Arc<Self> {
        Arc::new(Self { server, is_optional: false, latest: Mutex::default() })
    }

    /// A caller for a kind that the cluster may lack, or that RBAC may forbid.
    pub(super) fn optional(server: Arc<ApiServer>) -> Arc<Self> {
        Arc::new(Self { server, is_optional: true, latest: Mutex::default() })
    }

    pub(super) fn expects(&self, status: StatusCode) -> bool {
        self.is_optional && [StatusCode::NOT_FOUND, StatusCode::FORBIDDEN].contains(&status)
    }

    pub(super) fn cluster(&self) -> ClusterIdentity {
        self.latest.lock().cluster.clone()
    }

    pub(super) fn has_pings(&self) -> bool {
        self.latest.lock().version == Version::HTTP_2
    }

    /// kube's `Api` for one verb. Its errors go to [`Self::explain`].
    pub(super) fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
        self: &Arc<Self>,
        verb: Verb,
        namespace: &Option<String>,
    ) -> Api<K> {
        let resource = format!("{}.{}", K::plural(&()), K::group(&()));
        let place =
            namespace.as_ref().map_or("all namespaces".into(), |it| format!("namespace {it}"));
        let word = if verb == Verb::List { "list" } else { "watch" };
        let client =
            self.client(verb, format!("{word} {} in {place}", resource.trim_end_matches('.')));
        match namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        }
    }

    /// Makes a kube client with limits, since kube itself reads a body of any size and with no deadline.
    fn client(self: &Arc<Self>, verb: Verb, action: String) -> Client {
        let (caller, action) = (self.clone(), Arc::<str>::from(action));
        let send = move |request| {
            let (caller, action) = (caller.clone(), action.clone());
            async move {
                let (head, body) = caller.send(request, &action).await?.into_parts();
                let body = match verb {
                    Verb::List => Either::Left(Full::<Bytes>::new(
                        http::read(body).await.map_err(|it| caller.broken(it))?,
                    )),
                    Verb::Watch => Either::Right(http::lines(body)),
                };
                Ok::<_, ApiError>(Response::from_parts(head, body))
            }
        };
        Client::new(service_fn(send), "")
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &'static str) -> Result<T, ApiError> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = Uri::from_static(path);
        let response = self.send(request, &format!("get {path}")).await?;
        http::read_json(response.into_body()).await.map_err(|cause| self.broken(cause))
    }

    /// Sends a request, and turns any status but success into an error. `action` is what RBAC must allow.
    async fn send(
        &self,
        request: Request<Body>,
        action: &str,
    ) -> Result<Response<Incoming>, ApiError> {
        let access = self.server.login.access().await?;
        let session = self.server.session(&access).await?;
        let origin = url::origin(&access.config.cluster_url);
        let refusal = format!("{} cannot {action} at {origin}", access.identity);
        let cluster = ClusterIdentity {
            url: access.config.cluster_url.clone(),
            server_name: access.config.tls_server_name.clone(),
            authorities: access.config.root_cert.clone(),
        };
        let version = self.latest.lock().version;
        *self.latest.lock() =
            Call { refusal, origin, cluster, version, session: Some(session.clone()) };

        let headers = access.config.extra_headers_layer();
        let invalid = |error| LoginError::Settings(format!("cannot impersonate: {error}"));
        let service = ServiceBuilder::new()
            .layer(access.config.base_uri_layer())
            .layer(headers.map_err(invalid)?)
            .service_fn(|request| session.http.send(request));
        let response = service.oneshot(request).await.map_err(|cause| self.broken(cause))?;
        session.has_answered.store(true, Relaxed);
        self.latest.lock().version = response.version();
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

    /// Unwraps this module's error from kube's, or else describes kube's error without quoting a reply.
    pub(super) fn explain(&self, error: kube::Error) -> ApiError {
        match error {
            kube::Error::Api(status) => self.refused(*status, None),
            kube::Error::SerdeError(error) => self.broken(error.into()),
            kube::Error::ReadEvents(error) => {
                error.downcast().map_or_else(|it| self.malformed(it), |it| self.explain(it))
            }
            kube::Error::Service(error) => match error.downcast::<HttpError>() {
                Ok(cause) => self.broken(*cause),
                Err(error) => error.downcast().map_or_else(|it| self.malformed(it), |it| *it),
            },
            other => self.malformed(other),
        }
    }

    pub(super) fn malformed(&self, what: impl ToString) -> ApiError {
        self.broken(HttpError::Malformed(what.to_string()))
    }

    /// The error for a request that got no usable answer.
    fn broken(&self, cause: HttpError) -> ApiError {
        // Load balancers and restarts often end healthy connections, so that alone does not blame the address.
        let is_lost = matches!(cause, HttpError::Lost(_));
        self.end_session(|session| !(is_lost && session.has_answered.load(Relaxed)));
        ApiError::Broken { server: self.latest.lock().origin.clone(), cause }
    }

    /// The error for a request that the server refused, at once or in the middle of a watch.
    pub(super) fn refused(&self, reply: Status, retry_after: Option<u32>) -> ApiError {
        let status = StatusCode::from_u16(reply.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        if ![StatusCode::GONE, StatusCode::TOO_MANY_REQUESTS].contains(&status)
            && !self.expects(status)
        {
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
        if let Some(peer) = session.dialer.peer() {
            let mut suspect = self.server.suspect.lock();
            *suspect = is_at_fault(&session).then_some(peer).or(suspect.filter(|it| *it != peer));
        }
    }
}
