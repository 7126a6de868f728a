//! Calls to the API server. Each task has a connection of its own, and keeps it between calls.

use std::net::SocketAddr;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tracing::info;

use super::LocalNames;
use super::dial::{self, Hints};
use super::http::{self, Connection, HttpError};
use super::login::{Access, Login, LoginError};
use super::publisher::Publisher;
use crate::wire::Name;

pub struct Call {
    pub path: String,
    /// What RBAC must allow, such as "list endpointslices in namespace default".
    pub action: String,
}

/// The API server's account of a failure.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    code: u16,
    message: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("cannot log in to Kubernetes: {0}")]
    Login(#[from] LoginError),
    #[error("no answer from the API server {server}: {cause}")]
    Broken { server: String, cause: HttpError },
    #[error("{identity} cannot {action} at {server}: {status}: {message}")]
    Refused {
        identity: String,
        action: String,
        server: String,
        status: StatusCode,
        message: String,
    },
}

impl ApiError {
    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Refused { status, .. } => Some(*status),
            _ => None,
        }
    }

    pub fn is_malformed(&self) -> bool {
        matches!(self, Self::Broken { cause: HttpError::Malformed { .. }, .. })
    }
}

pub struct Api {
    login: Arc<Login>,
    local_names: LocalNames,
    publisher: Arc<Publisher>,
    /// What the latest call was made with.
    access: Option<Access>,
    connection: Option<Connection>,
    /// An address that took our connection and then let us down.
    suspect: Option<SocketAddr>,
}

impl Api {
    pub fn new(login: Arc<Login>, local_names: LocalNames, publisher: Arc<Publisher>) -> Self {
        Self { login, local_names, publisher, access: None, connection: None, suspect: None }
    }

    pub async fn get<T: DeserializeOwned>(&mut self, call: &Call) -> Result<T, ApiError> {
        let body = self.open(call).await?;
        http::read_json(body).await.map_err(|error| self.broken(error))
    }

    /// The body of a successful response.
    pub async fn open(&mut self, call: &Call) -> Result<Incoming, ApiError> {
        let access = self.login.access().await?;
        let earlier = self.access.replace(access.clone());
        if !earlier.is_some_and(|earlier| earlier.can_share_connection(&access)) {
            self.close();
        }
        let response = self.send(&access, &call.path).await.map_err(|error| self.broken(error))?;
        let code = response.status();
        if code.is_success() {
            return Ok(response.into_body());
        }
        if code == StatusCode::UNAUTHORIZED {
            access.reject();
        }
        let status: Status = http::read_json(response.into_body()).await.unwrap_or_default();
        Err(self.refusal(call, Status { code: code.as_u16(), ..status }))
    }

    async fn send(
        &mut self,
        access: &Access,
        path: &str,
    ) -> Result<hyper::Response<Incoming>, HttpError> {
        let connection = match self.connection.take().filter(Connection::is_open) {
            Some(connection) => connection,
            None => self.connect(access).await?,
        };
        let prefix = access.config.cluster_url.path().trim_end_matches('/');
        let mut request = Request::get(format!("{prefix}{path}")).body(String::new())?;
        *request.headers_mut() = access.headers.clone();
        self.connection.insert(connection).send(request).await
    }

    async fn connect(&self, access: &Access) -> Result<Connection, HttpError> {
        let host = access.config.cluster_url.host().and_then(|host| host.parse().ok());
        let hints = Hints {
            local: host.map_or_else(Vec::new, |host: Name| (self.local_names)(host.view())),
            learnt: self.publisher.apiserver_addresses(),
            suspect: self.suspect,
        };
        let dialled = dial::connect(&access.config, hints).await?;
        if let (true, Some(peer)) = (dialled.is_detour, dialled.connection.peer) {
            info!("reached the API server {} at its endpoint {peer}", self.server());
        }
        Ok(dialled.connection)
    }

    pub fn close(&mut self) {
        self.connection = None;
    }

    /// Ends the connection after `error`, and prefers another address if the fault may be this one's.
    pub fn hang_up(&mut self, error: &ApiError) {
        let Some(connection) = self.connection.take() else { return };
        let is_at_fault = match error {
            // Load balancers and restarts end sound connections all the time.
            ApiError::Broken { cause: HttpError::Lost(_), .. } => !connection.has_answered,
            ApiError::Broken { .. } => true,
            _ => error.status().is_some_and(|status| status.is_server_error()),
        };
        self.suspect = connection.peer.filter(|_| is_at_fault);
    }

    pub fn broken(&self, cause: HttpError) -> ApiError {
        ApiError::Broken { server: self.server(), cause }
    }

    pub fn refusal(&self, call: &Call, Status { code, message }: Status) -> ApiError {
        let status = StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let message = match status {
            StatusCode::UNAUTHORIZED => "the credential is wrong, expired or revoked".into(),
            _ if message.is_empty() => "no reason given".into(),
            _ => message.chars().take(500).collect(),
        };
        ApiError::Refused {
            identity: self.access.as_ref().map(|used| used.identity.clone()).unwrap_or_default(),
            action: call.action.clone(),
            server: self.server(),
            status,
            message,
        }
    }

    fn server(&self) -> String {
        self.access.as_ref().map(|used| http::origin(&used.config.cluster_url)).unwrap_or_default()
    }
}
