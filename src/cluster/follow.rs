//! Lists one kind of object, and then watches it, for ever.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use hyper::StatusCode;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::core::NamespaceResourceScope;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::api::{ApiError, ApiServer, Caller, Verb};
use super::backoff::Backoff;

/// The server is asked to end each watch after so many seconds.
const WATCH_SECONDS: RangeInclusive<u32> = 300..=600;
/// HTTP/1 has no pings, so only renewals show that the connection is alive.
const HTTP1_WATCH_SECONDS: RangeInclusive<u32> = 30..=40;
/// Extra time for the API server's end of a watch to arrive.
const GRACE: Duration = Duration::from_secs(5);
const PAGE_SIZE: u32 = 500;
/// For all the pages of a list.
const LIST_DEADLINE: Duration = Duration::from_secs(120);
/// A cluster that was restored from a backup accepts the old resource version and then stays silent. So a watch that
/// resumes after the API server was unreachable is checked by a new list, this much later.
const RECHECK_SECONDS: RangeInclusive<u64> = 30..=120;

#[derive(Default)]
pub struct Selector {
    /// `None` means all namespaces.
    pub namespace: Option<String>,
    pub labels: Option<String>,
    pub fields: Option<String>,
}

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

/// Receives a watch's events. The watch is paused until each call returns.
pub trait Subscriber: Send + Sync + 'static {
    type Object: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + DeserializeOwned
        + Clone
        + Debug
        + Send;
    /// Each object is cut down to this as it comes, so that a long list stays small.
    type Kept: From<Self::Object> + Send;

    /// Whether every existing object is needed. If not, a list is empty and only gives the resource version to watch
    /// from.
    const NEEDS_ALL: bool = true;

    /// Whether the kind may be missing or forbidden for good. If it is, retries back off much further.
    const IS_OPTIONAL: bool = false;

    /// Called when the cluster lacks an optional kind.
    fn note_absence(&self) {}

    /// No watch is open from now until the state is set to `Watching`.
    fn note_gap(&self) {}

    fn apply(&self, change: Change<Self::Kept>) -> impl Future<Output = ()> + Send;
    fn set_state(&self, state: WatchState) -> impl Future<Output = ()> + Send;
}

pub async fn follow<S: Subscriber>(server: Arc<ApiServer>, selector: Selector, subscriber: S) {
    let caller = if S::IS_OPTIONAL { Caller::optional(server) } else { Caller::new(server) };
    let [lists, watches] = [Verb::List, Verb::Watch].map(|it| caller.api(it, &selector.namespace));
    let backoff = Backoff::default();
    let mut watch = ListWatch { caller, lists, watches, selector, subscriber, backoff };
    loop {
        watch.list_and_watch().await;
    }
}

struct ListWatch<S: Subscriber> {
    caller: Arc<Caller>,
    lists: Api<S::Object>,
    watches: Api<S::Object>,
    selector: Selector,
    subscriber: S,
    backoff: Backoff,
}

/// How a watch has ended.
enum End {
    OnTime,
    Early,
    /// The kubeconfig now names another cluster, where the resource version means nothing.
    OtherCluster,
    NotOpened(ApiError),
    Broken(ApiError),
}

impl<S: Subscriber> ListWatch<S> {
    /// Returns when the objects must be listed again.
    async fn list_and_watch(&mut self) {
        self.subscriber.note_gap();
        let listed = timeout(LIST_DEADLINE, self.list()).await;
        let mut version =
            match listed.unwrap_or_else(|_| Err(self.caller.malformed("the list does not end"))) {
                Ok(version) => version,
                Err(error) => return self.pause_after(&error).await,
            };
        let mut recheck = None;
        for resumptions in 0_u64.. {
            let end = match recheck {
                Some(deadline) => timeout_at(deadline, self.watch(&mut version)).await.ok(),
                None => Some(self.watch(&mut version).await),
            };
            self.subscriber.note_gap();
            let error = match end {
                None | Some(End::OtherCluster) => return,
                Some(End::OnTime) => continue,
                Some(End::Early) => {
                    sleep(self.backoff.next_pause()).await;
                    continue;
                }
                Some(End::NotOpened(error))
                    if error.status() != Some(StatusCode::TOO_MANY_REQUESTS) =>
                {
                    recheck = Some(
                        Instant::now() + Duration::from_secs(rand::random_range(RECHECK_SECONDS)),
                    );
                    error
                }
                Some(End::NotOpened(error) | End::Broken(error)) => error,
            };
            // List again at once: any backoff was applied before the watch resumed.
            if error.status() == Some(StatusCode::GONE) && resumptions > 0 {
                return;
            }
            self.pause_after(&error).await;
            if !error.can_resume() {
                return;
            }
        }
    }

    /// Lists the objects for the subscriber, and returns the list's resource version.
    async fn list(&self) -> Result<String, ApiError> {
        let Selector { labels, fields, .. } = &self.selector;
        let (label_selector, field_selector) = (labels.clone(), fields.clone());
        let mut page = match S::NEEDS_ALL {
            true => ListParams { label_selector, field_selector, ..ListParams::default() }
                .limit(PAGE_SIZE),
            // With a selector, the server might read every object to find one.
            false => ListParams::default().limit(1),
        };
        let mut objects = Vec::new();
        loop {
            let list = self.lists.list(&page).await.map_err(|error| self.caller.explain(error))?;
            objects.extend(list.items.into_iter().filter(|_| S::NEEDS_ALL).map(S::Kept::from));
            page.continue_token =
                list.metadata.continue_.filter(|it| S::NEEDS_ALL && !it.is_empty());
            if page.continue_token.is_none() {
                let version = self.version(list.metadata.resource_version)?;
                self.subscriber.apply(Change::Listed(objects)).await;
                return Ok(version);
            }
        }
    }

    async fn watch(&mut self, version: &mut String) -> End {
        let (cluster, has_pings) = (self.caller.cluster(), self.caller.has_pings());
        let seconds =
            rand::random_range(if has_pings { WATCH_SECONDS } else { HTTP1_WATCH_SECONDS });
        let (label_selector, field_selector) =
            (self.selector.labels.clone(), self.selector.fields.clone());
        let parameters = WatchParams { label_selector, field_selector, ..WatchParams::default() }
            .timeout(seconds);
        let opened = self.watches.watch(&parameters, version).await;
        let mut events = pin!(match opened.map_err(|error| self.caller.explain(error)) {
            _ if self.caller.cluster() != cluster => return End::OtherCluster,
            Ok(events) => events,
            Err(error) => return End::NotOpened(error),
        });
        // The server's clock has been running since before its response.
        let due = Instant::now() + Duration::from_secs(seconds.into()).mul_f64(0.9);
        // A proxy may keep the connection alive, and pass on nothing.
        let overdue = Instant::now() + Duration::from_secs(seconds.into()) + GRACE;
        self.backoff.working();
        self.subscriber.set_state(WatchState::Watching).await;
        loop {
            let result = match timeout_at(overdue, events.try_next()).await.unwrap_or(Ok(None)) {
                Ok(Some(event)) => self.take(event).await,
                Ok(None) if Instant::now() < due => return End::Early,
                Ok(None) => return End::OnTime,
                Err(error) => Err(self.caller.explain(error)),
            };
            match result {
                Ok(newer) => *version = newer,
                Err(error) => return End::Broken(error),
            }
        }
    }

    /// Passes an event to the subscriber, and returns its resource version.
    async fn take(&self, event: WatchEvent<S::Object>) -> Result<String, ApiError> {
        let (object, change): (_, fn(_) -> _) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, Change::Applied),
            WatchEvent::Deleted(object) => (object, Change::Deleted),
            WatchEvent::Bookmark(bookmark) => return Ok(bookmark.metadata.resource_version),
            WatchEvent::Error(status) => return Err(self.caller.refused(*status, None)),
        };
        let version = self.version(object.meta().resource_version.clone())?;
        self.subscriber.apply(change(object.into())).await;
        Ok(version)
    }

    fn version(&self, given: Option<String>) -> Result<String, ApiError> {
        given
            .filter(|it| !it.is_empty())
            .ok_or_else(|| self.caller.malformed("it has no resource version"))
    }

    async fn pause_after(&mut self, error: &ApiError) {
        match error.status() {
            // 410 Gone only means that the resource version is too old.
            Some(StatusCode::GONE) => {}
            Some(StatusCode::NOT_FOUND) if S::IS_OPTIONAL => self.subscriber.note_absence(),
            _ => self.subscriber.set_state(WatchState::Failing(error.to_string())).await,
        }
        let pause = match error.status() {
            Some(status) if self.caller.expects(status) => self.backoff.next_long_pause(),
            _ => self.backoff.next_pause(),
        };
        sleep(error.retry_after() + pause).await;
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use futures_util::stream;
    use http_body_util::{Either, Full, StreamBody};
    use hyper::Response;
    use hyper::body::{Bytes, Frame};
    use k8s_openapi::api::discovery::v1::EndpointSlice;
    use kube::Client;
    use kube::core::Status;
    use tower::service_fn;

    use super::*;

    struct Unread;

    impl Subscriber for Unread {
        type Object = EndpointSlice;
        type Kept = EndpointSlice;

        async fn apply(&self, _: Change<EndpointSlice>) {}
        async fn set_state(&self, _: WatchState) {}
    }

    /// When one watch is refused and the later ones stay silent: whether the slices are listed again, and how many
    /// of those watches there were.
    async fn after_refusal(status: StatusCode) -> (bool, usize) {
        let caller = Caller::new(ApiServer::new(None, Arc::new(|_| Vec::new())).into());
        let list = Full::<Bytes>::from(r#"{"metadata":{"resourceVersion":"7"},"items":[]}"#);
        let refusal = caller.refused(Status::default().with_code(status.as_u16()), None);
        let (mut first, silent) =
            ([Ok(Either::Left(list)), Err(refusal)].into_iter(), Arc::new(AtomicUsize::new(0)));
        let count = silent.clone();
        let reply = move |_| {
            let body = first.next().unwrap_or_else(|| {
                count.fetch_add(1, Relaxed);
                Ok(Either::Right(StreamBody::new(stream::pending::<
                    Result<Frame<Bytes>, Infallible>,
                >())))
            });
            std::future::ready(body.map(Response::new))
        };
        let lists = Api::default_namespaced(Client::new(service_fn(reply), "default"));
        let (watches, (selector, backoff)) = (lists.clone(), Default::default());
        let mut watch = ListWatch { caller, lists, watches, selector, subscriber: Unread, backoff };

        let start = Instant::now();
        let patience = Duration::from_secs(RECHECK_SECONDS.end() + 1);
        let ended = timeout(patience, watch.list_and_watch()).await.is_ok();
        assert!(start.elapsed().as_secs() >= *RECHECK_SECONDS.start());
        (ended, silent.load(Relaxed))
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_is_checked_after_an_outage_but_only_renewed_after_throttling() {
        assert!(after_refusal(StatusCode::SERVICE_UNAVAILABLE).await.0);
        assert!(matches!(after_refusal(StatusCode::TOO_MANY_REQUESTS).await, (false, 3..=4)));
    }
}
