//! `/health`, `/ready` and `/metrics`.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::scrape;
use crate::app::{DEAD_WORKER, Instance};
use crate::config::HttpRoute;
use crate::logging::Escaped;
use crate::sys;
use crate::tasks::unblock;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_SIZE: usize = 16 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(10);
pub(super) const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// Listens until it is dropped.
pub struct HttpServer {
    routes: Arc<ArcSwap<Vec<HttpRoute>>>,
    _task: AbortOnDropHandle<()>,
}

impl HttpServer {
    pub fn start(
        listener: std::net::TcpListener,
        routes: Vec<HttpRoute>,
        instance: Arc<Instance>,
    ) -> io::Result<Self> {
        // While two servers share the port, the newer one answers every scrape. Taking turns would make counters jump
        // up and down. Sandboxes that lack the option must do without.
        let _ = sys::prefer_second_listener(&listener);
        let routes = Arc::new(ArcSwap::from_pointee(routes));
        let task = tokio::spawn(accept(TcpListener::from_std(listener)?, routes.clone(), instance));
        Ok(Self { routes, _task: AbortOnDropHandle::new(task) })
    }

    pub fn set_routes(&self, routes: Vec<HttpRoute>) {
        self.routes.store(Arc::new(routes));
    }
}

/// The requests under way on one socket. At the cap the oldest is aborted, so idle clients cannot lock a probe out.
#[derive(Default)]
pub(super) struct Sessions(VecDeque<AbortOnDropHandle<()>>);

impl Sessions {
    pub fn add(&mut self, session: impl Future<Output = ()> + Send + 'static) {
        self.0.retain(|session| !session.is_finished());
        if self.0.len() == MAX_CONNECTIONS {
            self.0.pop_front();
        }
        self.0.push_back(AbortOnDropHandle::new(tokio::spawn(session)));
    }
}

async fn accept(
    listener: TcpListener,
    routes: Arc<ArcSwap<Vec<HttpRoute>>>,
    instance: Arc<Instance>,
) {
    let mut sessions = Sessions::default();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => sessions.add(serve(stream, routes.load_full(), instance.clone())),
            Err(error) => {
                warn!("cannot accept an HTTP connection: {error}");
                sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

async fn serve(stream: TcpStream, routes: Arc<Vec<HttpRoute>>, instance: Arc<Instance>) {
    let (routes, instance) = (&routes, &instance);
    let service = service_fn(|request| async move {
        if request.uri().path() == "/metrics"
            && let Some(kernel_cache) = instance.running_kernel_cache().cloned()
        {
            unblock(move || kernel_cache.refresh()).await;
        }
        Ok::<_, Infallible>(respond(&request, routes, instance))
    });
    let mut builder = http1::Builder::new();
    builder.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_SIZE);
    // Errors are ignored: hyper has answered a bad request itself, and a slow client is just disconnected.
    let _ = timeout(TIME_LIMIT, builder.serve_connection(TokioIo::new(stream), service)).await;
}

fn respond(
    request: &Request<Incoming>,
    routes: &[HttpRoute],
    instance: &Instance,
) -> Response<Full<Bytes>> {
    let probe = |causes: Vec<String>| match causes.is_empty() {
        true => (StatusCode::OK, "OK".to_owned()),
        false => (
            StatusCode::SERVICE_UNAVAILABLE,
            causes.iter().map(|cause| format!("{}\n", Escaped(cause))).collect(),
        ),
    };
    let mut content_type = "text/plain; charset=utf-8";
    let [until_ready, continuously] =
        [false, true].map(|continuously| HttpRoute::Ready { continuously });
    let (status, body) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
        }
        "/health" if routes.contains(&HttpRoute::Health) => {
            probe(Vec::from_iter((!instance.is_alive()).then(|| DEAD_WORKER.into())))
        }
        "/ready" if routes.contains(&continuously) => probe(instance.unready(true)),
        "/ready" if routes.contains(&until_ready) => probe(instance.unready(false)),
        "/metrics" if routes.contains(&HttpRoute::Metrics) => {
            content_type = "text/plain; version=0.0.4; charset=utf-8";
            (StatusCode::OK, scrape::render(instance))
        }
        _ => (StatusCode::NOT_FOUND, "not found\n".into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
