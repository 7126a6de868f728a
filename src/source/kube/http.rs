//! HTTP/1.1 on one connection, with a limit on every wait and every size.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::header::{ACCEPT, HOST, HeaderValue, USER_AGENT};
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::tls::TlsError;

/// For a response's head, and again for a body that is not a stream.
const DEADLINE: Duration = Duration::from_secs(15);
const SIZE_LIMIT: usize = 32 << 20;
const AGENT: &str = concat!("sidecar-dns/", env!("CARGO_PKG_VERSION"));

#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    /// What went wrong at each address.
    #[error("{}", .0.join(", "))]
    Unreachable(Vec<String>),
    #[error("{0}")]
    Settings(String),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("the connection went silent")]
    Silent,
    #[error("the connection broke: {0}")]
    Lost(String),
    #[error("the reply is larger than {} MiB", SIZE_LIMIT >> 20)]
    TooLarge,
    /// serde's own message would quote the reply, which may hold a token.
    #[error("the reply is not the expected JSON at line {line}, column {column}")]
    Malformed { line: usize, column: usize },
    #[error("cannot form a request: {0}")]
    Request(#[from] hyper::http::Error),
}

impl From<serde_json::Error> for HttpError {
    fn from(error: serde_json::Error) -> Self {
        Self::Malformed { line: error.line(), column: error.column() }
    }
}

impl From<hyper::Error> for HttpError {
    fn from(error: hyper::Error) -> Self {
        Self::Lost(root_cause(&error))
    }
}

pub fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    // rustls explains a peer's crash with a link to its manual.
    let text = error.to_string();
    if text.contains("close_notify") { "closed by the peer".into() } else { text }
}

/// The host and port, without any password that the URL has.
fn authority(url: &Uri) -> &str {
    url.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}

/// A URL as it may be logged.
pub fn origin(url: &Uri) -> String {
    format!("{}://{}", url.scheme_str().unwrap_or("https"), authority(url))
}

pub struct Connection {
    /// Unknown behind a proxy.
    pub peer: Option<SocketAddr>,
    pub has_answered: bool,
    host: HeaderValue,
    sender: http1::SendRequest<String>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Connection {
    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        url: &Uri,
        peer: Option<SocketAddr>,
    ) -> Result<Self, HttpError> {
        let host = HeaderValue::from_str(authority(url)).map_err(hyper::http::Error::from)?;
        let (sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
        let _driver = AbortOnDropHandle::new(tokio::spawn(driver));
        Ok(Self { peer, has_answered: false, host, sender, _driver })
    }

    pub fn is_open(&self) -> bool {
        !self.sender.is_closed()
    }

    pub async fn send(
        &mut self,
        mut request: Request<String>,
    ) -> Result<Response<Incoming>, HttpError> {
        let headers = request.headers_mut();
        headers.insert(HOST, self.host.clone());
        headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        headers.insert(USER_AGENT, HeaderValue::from_static(AGENT));
        let exchange = async {
            self.sender.ready().await?;
            self.sender.send_request(request).await
        };
        let response = timeout(DEADLINE, exchange).await.map_err(|_| HttpError::Silent)??;
        self.has_answered = true;
        Ok(response)
    }
}

pub async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T, HttpError> {
    match timeout(DEADLINE, Limited::new(body, SIZE_LIMIT).collect()).await {
        Ok(Ok(body)) => Ok(serde_json::from_slice(&body.to_bytes())?),
        Ok(Err(error)) => Err(error
            .downcast::<hyper::Error>()
            .map_or(HttpError::TooLarge, |error| (*error).into())),
        Err(_) => Err(HttpError::Silent),
    }
}

/// A streamed body, one line at a time.
pub struct Lines {
    body: Incoming,
    unread: hyper::body::Bytes,
}

impl Lines {
    pub fn new(body: Incoming) -> Self {
        Self { body, unread: Default::default() }
    }

    /// A last line without its end is dropped: the next watch resumes before it.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, HttpError> {
        let mut line = Vec::new();
        while line.len() <= SIZE_LIMIT {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                line.extend_from_slice(&self.unread.split_to(end + 1));
                return Ok(Some(line));
            }
            line.extend_from_slice(&std::mem::take(&mut self.unread));
            let Some(frame) = self.body.frame().await else { return Ok(None) };
            self.unread = frame?.into_data().unwrap_or_default();
        }
        Err(HttpError::TooLarge)
    }
}
