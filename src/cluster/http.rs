//! hyper's client over [`Dialer`], with a limit on every wait and every size.

use std::error::Error;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{ACCEPT, HeaderValue, USER_AGENT};
use hyper::{Request, Response, Uri};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::capture_connection;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, service_fn};

use super::dial::{Dialer, Stream, io_kind, root_cause};

/// The timeout for a response's headers, and again for a body that is not a stream.
const DEADLINE: Duration = Duration::from_secs(15);
/// An HTTP/2 connection that has been quiet for this long gets a ping.
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// A connection that sends nothing for this long is dead, however alive TCP says it is.
const SILENCE: Duration = Duration::from_secs(45);
const SIZE_LIMIT: usize = 32 << 20;
const AGENT: &str = concat!("sidecar-dns/", env!("CARGO_PKG_VERSION"));

/// Why a request failed. No variant has a `source`, since kube would find a broken connection there and hide it.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    /// What went wrong at each address.
    #[error("{0}")]
    Unreachable(String),
    #[error("the connection went silent")]
    Silent,
    #[error("the connection broke: {0}")]
    Lost(String),
    #[error("the reply is larger than {} MiB", SIZE_LIMIT >> 20)]
    TooLarge,
    #[error("the reply is not the expected JSON: {0}")]
    Malformed(String),
}

impl From<serde_json::Error> for HttpError {
    /// serde's own message would quote the reply, which may hold a token.
    fn from(error: serde_json::Error) -> Self {
        Self::Malformed(format!("line {}, column {}", error.line(), error.column()))
    }
}

impl HttpError {
    fn interrupted(error: &(dyn Error + 'static)) -> Self {
        match io_kind(error) {
            Some(ErrorKind::TimedOut) => Self::Silent,
            _ => Self::Lost(root_cause(error)),
        }
    }
}

type Connector = TimeoutConnector<BoxCloneSyncService<Uri, Stream, BoxError>>;

/// Connections to one server. They close when this is dropped.
pub struct HttpClient(Client<Connector, kube::client::Body>);

impl HttpClient {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        let dial = service_fn(move |_| dialer.clone().connect());
        let mut connector = TimeoutConnector::new(BoxCloneSyncService::new(dial));
        connector.set_read_timeout(Some(SILENCE));
        let mut builder = legacy::Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).pool_idle_timeout(None);
        builder.http2_keep_alive_interval(PING_INTERVAL).http2_keep_alive_while_idle(true);
        Self(builder.http2_keep_alive_timeout(SILENCE).build(connector))
    }

    pub async fn send(
        &self,
        mut request: Request<kube::client::Body>,
    ) -> Result<Response<Incoming>, HttpError> {
        request.headers_mut().entry(ACCEPT).or_insert(HeaderValue::from_static("application/json"));
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(AGENT));
        let mut connection = capture_connection(&mut request);
        // The dialer has deadlines of its own.
        let overdue = async {
            connection.wait_for_connection_metadata().await;
            sleep(DEADLINE).await;
        };
        tokio::select! {
            response = self.0.request(request) => response.map_err(|error| match error.is_connect() {
                true => HttpError::Unreachable(root_cause(&error)),
                false => HttpError::interrupted(&error),
            }),
            () = overdue => Err(HttpError::Silent),
        }
    }
}

pub async fn read(body: Incoming) -> Result<Bytes, HttpError> {
    match timeout(DEADLINE, Limited::new(body, SIZE_LIMIT).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<hyper::Error>() => Err(HttpError::interrupted(&*error)),
        Ok(Err(_)) => Err(HttpError::TooLarge),
        Err(_) => Err(HttpError::Silent),
    }
}

pub async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T, HttpError> {
    Ok(serde_json::from_slice(&read(body).await?)?)
}

/// A streamed body whose lines have a limit, since kube's reader has none.
pub fn lines(body: Incoming) -> impl Body<Data = Bytes, Error = HttpError> {
    let mut length = 0;
    StreamBody::new(body.into_data_stream().map(move |data| {
        let data = data.map_err(|error| HttpError::interrupted(&error))?;
        length = data.iter().rev().position(|&byte| byte == b'\n').unwrap_or(length + data.len());
        if length > SIZE_LIMIT { Err(HttpError::TooLarge) } else { Ok(Frame::data(data)) }
    }))
}
