//! Runs kube's watcher for one kind of object in one namespace or in all, and decides when it asks again and when it starts over.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes};
use hyper::{Request, Response, StatusCode, Version};
use kube::core::{NamespaceResourceScope, Status};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};
use tower::{BoxError, service_fn};

use super::api::{ApiError, ApiServer, Caller, ClusterIdentity};
use super::backoff::Backoff;
use super::http::{self, HttpError};

/// The server is asked to end each watch after so many seconds.
const WATCH_SECONDS: RangeInclusive<u32> = 300..=600;
/// HTTP/1 has no pings, so only renewals show that the connection is alive.
const HTTP1_WATCH_SECONDS: RangeInclusive<u32> = 30..=40;
/// For all the pages of a list.
const LIST_DEADLINE: Duration = Duration::from_secs(120);
/// A cluster that was restored from a backup accepts our resource version and then stays silent.
/// So a watch that resumes after the server was away is checked by a list, this much later.
const RECHECK_SECONDS: RangeInclusive<u64> = 30..=120;

pub enum Change<T> {
    /// A whole list, which replaces what the watch had found.
    Listed(Vec<T>),
    Applied(T),
    Deleted(T),
}

#[derive(Default, PartialEq, Eq)]
pub enum WatchState {
    #[default]
    Starting,
    Watching,
    Failing(String),
}

/// Takes what a watch finds. The watch waits meanwhile.
pub trait Subscriber: Send + Sync + 'static {
    type Object: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + DeserializeOwned
        + Clone
        + Debug
        + Send;
    /// Each object is cut down to this as it comes, so that a long list stays small.
    type Kept: From<Self::Object> + Send;

    /// If not, a list is cut to one object, and only gives the resource version to watch from.
    const NEEDS_ALL: bool = true;

    /// No watch is open from now until the state is set to `Watching`.
    fn note_gap(&self) {}

    fn apply(&self, change: Change<Self::Kept>) -> impl Future<Output = ()> + Send;
    fn set_state(&self, state: WatchState) -> impl Future<Output = ()> + Send;
}

struct Watch<S> {
    namespace: Option<String>,
    caller: Caller,
    subscriber: S,
    pace: Mutex<Pace>,
}

#[derive(Default)]
struct Pace {
    backoff: Backoff,
    /// When the open watch is meant to end.
    due: Option<Instant>,
    /// The cluster that gave the list, and the HTTP version of its latest response.
    cluster: ClusterIdentity,
    version: Version,
    watches_since_list: u32,
}

pub async fn follow(
    namespace: Option<String>,
    selector: watcher::Config,
    server: Arc<ApiServer>,
    subscriber: impl Subscriber,
) {
    let (config, caller) = (selector.timeout(*WATCH_SECONDS.end()), Caller::new(server));
    let watch = Arc::new(Watch { namespace, caller, subscriber, pace: Mutex::default() });
    let sender = watch.clone();
    let client = Client::new(service_fn(move |request| sender.clone().send(request)), "");
    let api = match &watch.namespace {
        Some(namespace) => Api::namespaced(client, namespace),
        None => Api::all(client),
    };
    loop {
        watch.run(api.clone(), config.clone()).await;
    }
}

impl<S: Subscriber> Watch<S> {
    /// Returns when the objects must be listed again.
    async fn run(&self, api: Api<S::Object>, config: watcher::Config) {
        let mut events = pin!(watcher(api, config));
        let (mut listing, mut deadline) = (None, None);
        loop {
            let event = match deadline {
                Some(deadline) => timeout_at(deadline, events.next()).await.unwrap_or(None),
                None => events.next().await,
            };
            match event {
                Some(Ok(Event::Init)) => {
                    (listing, deadline) = (Some(Vec::new()), Some(Instant::now() + LIST_DEADLINE));
                }
                Some(Ok(Event::InitApply(object))) => {
                    listing.get_or_insert_default().push(object.into());
                }
                Some(Ok(Event::InitDone)) => {
                    deadline = None;
                    self.subscriber.apply(Change::Listed(listing.take().unwrap_or_default())).await;
                }
                Some(Ok(Event::Apply(object))) => {
                    self.subscriber.apply(Change::Applied(object.into())).await
                }
                Some(Ok(Event::Delete(object))) => {
                    self.subscriber.apply(Change::Deleted(object.into())).await;
                }
                Some(Err(error)) => {
                    let could_not_start = matches!(error, watcher::Error::WatchStartFailed(_));
                    let error = self.explain(error);
                    self.pause_after(&error).await;
                    if !can_resume(&error) {
                        return;
                    }
                    if could_not_start && error.status() != Some(StatusCode::TOO_MANY_REQUESTS) {
                        let delay = Duration::from_secs(rand::random_range(RECHECK_SECONDS));
                        deadline = Some(Instant::now() + delay);
                    }
                }
                None if listing.is_some() => {
                    let cause = HttpError::Malformed("the list does not end".into());
                    return self.pause_after(&self.caller.broken(cause)).await;
                }
                None => return,
            }
        }
    }

    async fn pause_after(&self, error: &ApiError) {
        self.pace.lock().due = None;
        self.subscriber.note_gap();
        // 410 only says that our resource version has aged.
        if error.status() != Some(StatusCode::GONE) {
            self.subscriber.set_state(WatchState::Failing(error.to_string())).await;
        } else if self.pace.lock().watches_since_list > 1 {
            // Resuming has had its pause already.
            return;
        }
        let pause = self.pace.lock().backoff.next_pause();
        sleep(error.retry_after() + pause).await;
    }

    /// Makes one of kube's requests. kube never says that a watch has opened, and would reopen an
    /// ended one at once.
    async fn send(
        self: Arc<Self>,
        mut request: Request<kube::client::Body>,
    ) -> Result<Response<impl Body<Data = Bytes, Error = BoxError>>, BoxError> {
        let resource = format!("{}.{}", S::Object::plural(&()), S::Object::group(&()));
        let place =
            self.namespace.as_ref().map_or("all namespaces".into(), |it| format!("namespace {it}"));
        let action = |verb| format!("{verb} {} in {place}", resource.trim_end_matches('.'));
        let url = request.uri().to_string();
        self.subscriber.note_gap();
        if !url.contains("watch=true") {
            if !S::NEEDS_ALL {
                // With a selector, the server might read every object to find one.
                *request.uri_mut() = format!("{}?limit=1", request.uri().path()).parse()?;
            }
            let (head, body) = self.caller.send(request, &action("list")).await?.into_parts();
            self.pace.lock().listed(self.caller.cluster(), head.version);
            let mut list = http::read(body).await?;
            if !S::NEEDS_ALL {
                let version =
                    serde_json::from_slice::<Value>(&list)?["metadata"]["resourceVersion"].clone();
                list = json!({ "metadata": { "resourceVersion": version }, "items": [] })
                    .to_string()
                    .into();
            }
            return Ok(Response::from_parts(head, Either::Left(Full::new(list))));
        }

        let (pause, seconds) = self.pace.lock().next_watch();
        sleep(pause).await;
        let timeout = |seconds| format!("timeoutSeconds={seconds}");
        *request.uri_mut() =
            url.replace(&timeout(*WATCH_SECONDS.end()), &timeout(seconds)).parse()?;
        let response = self.caller.send(request, &action("watch")).await?;
        if self.pace.lock().cluster != self.caller.cluster() {
            // The kubeconfig now names another cluster, where our resource version means nothing.
            let gone = Status::default().with_code(StatusCode::GONE.as_u16());
            return Err(self.caller.refused(gone, None).into());
        }
        self.pace.lock().opened(seconds, response.version());
        self.subscriber.set_state(WatchState::Watching).await;
        Ok(response.map(|body| Either::Right(http::lines(body))))
    }

    /// Finds our own error inside kube's, or else describes kube's without quoting a reply.
    fn explain(&self, error: watcher::Error) -> ApiError {
        use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
        let malformed = |what: &str| self.caller.broken(HttpError::Malformed(what.into()));
        let error = match error {
            WatchFailed(kube::Error::ReadEvents(error)) => {
                error.downcast().unwrap_or_else(kube::Error::ReadEvents)
            }
            InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error,
            watcher::Error::WatchError(status) => kube::Error::Api(status),
            watcher::Error::NoResourceVersion => return malformed("it has no resource version"),
        };
        match error {
            kube::Error::Api(status) => self.caller.refused(*status, None),
            kube::Error::SerdeError(error) => self.caller.broken(error.into()),
            kube::Error::Service(error) => match error.downcast::<HttpError>() {
                Ok(cause) => self.caller.broken(*cause),
                Err(error) => {
                    error.downcast().map_or_else(|it| malformed(&it.to_string()), |it| *it)
                }
            },
            other => malformed(&other.to_string()),
        }
    }
}

/// Whether no event can have been lost, and the same watch is worth asking for again.
fn can_resume(error: &ApiError) -> bool {
    match error {
        ApiError::Login(_) => true,
        ApiError::Broken { cause, .. } => {
            !matches!(cause, HttpError::Malformed(_) | HttpError::TooLarge)
        }
        // 504 is how the server refuses a resource version from the future.
        ApiError::Refused { status, .. } => matches!(status.as_u16(), 429 | 502 | 503),
    }
}

impl Pace {
    fn listed(&mut self, cluster: ClusterIdentity, version: Version) {
        (self.cluster, self.version) = (cluster, version);
        (self.due, self.watches_since_list) = (None, 0);
    }

    /// The pause before a watch, and how many seconds it should last.
    fn next_watch(&mut self) -> (Duration, u32) {
        self.watches_since_list += 1;
        let ended_early = self.due.take().is_some_and(|due| Instant::now() < due);
        let pause = if ended_early { self.backoff.next_pause() } else { Duration::ZERO };
        let has_pings = self.version == Version::HTTP_2;
        (pause, rand::random_range(if has_pings { WATCH_SECONDS } else { HTTP1_WATCH_SECONDS }))
    }

    fn opened(&mut self, seconds: u32, version: Version) {
        // The server's clock has been running since before its response.
        self.due = Some(Instant::now() + Duration::from_secs(seconds.into()).mul_f64(0.9));
        self.version = version;
        self.backoff.working();
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::stream;
    use http_body_util::StreamBody;
    use hyper::body::Frame;
    use k8s_openapi::api::discovery::v1::EndpointSlice;
    use tokio::time::timeout;

    use super::*;
    use crate::source::kube::login::Login;

    struct Unread;

    impl Subscriber for Unread {
        type Object = EndpointSlice;
        type Kept = EndpointSlice;

        async fn apply(&self, _: Change<EndpointSlice>) {}
        async fn set_state(&self, _: WatchState) {}
    }

    /// Whether the slices are listed again, when one watch is refused and the next stays silent.
    async fn lists_again_after(status: StatusCode) -> bool {
        let server = ApiServer::new(Login::new(None), Arc::new(|_| Vec::new()), None);
        let (namespace, caller) = (None, Caller::new(server.into()));
        let watch = Watch { namespace, caller, subscriber: Unread, pace: Mutex::default() };

        let list = Full::<Bytes>::from(r#"{"metadata":{"resourceVersion":"7"},"items":[]}"#);
        let refusal = watch.caller.refused(Status::default().with_code(status.as_u16()), None);
        let silence = StreamBody::new(stream::pending::<Result<Frame<Bytes>, Infallible>>());
        let mut replies =
            [Ok(Either::Left(list)), Err(refusal), Ok(Either::Right(silence))].into_iter();
        let reply = move |_| std::future::ready(replies.next().unwrap().map(Response::new));
        let api = Api::default_namespaced(Client::new(service_fn(reply), "default"));

        let start = Instant::now();
        let patience = Duration::from_secs(RECHECK_SECONDS.end() + 1);
        let ended = timeout(patience, watch.run(api, watcher::Config::default())).await.is_ok();
        assert!(start.elapsed().as_secs() >= *RECHECK_SECONDS.start());
        ended
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_is_checked_after_an_outage_but_not_after_throttling() {
        assert!(lists_again_after(StatusCode::SERVICE_UNAVAILABLE).await);
        assert!(!lists_again_after(StatusCode::TOO_MANY_REQUESTS).await);
    }
}
