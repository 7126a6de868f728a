//! List, then watch, for ever.

use std::convert::Infallible;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::api::{Api, ApiError, Call, Status};
use super::backoff::Backoff;
use super::http::{HttpError, Lines};
use super::inventory::Change;
use super::publisher::{Health, Publisher};
use super::scope::{Scope, escape};
use super::slice::{Metadata, Object};

/// The server is asked to end each watch after so many seconds. One that outlives them by
/// [`GRACE`] is dead, however alive its connection looks.
const WATCH_SECONDS: RangeInclusive<u64> = 30..=40;
const GRACE: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct List {
    metadata: Metadata,
    items: Option<Vec<Object>>,
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
enum Event {
    Added(Object),
    Modified(Object),
    Deleted(Object),
    Bookmark(Object),
    Error(Status),
}

struct Watcher {
    scope: Scope,
    api: Api,
    publisher: Arc<Publisher>,
    backoff: Backoff,
}

pub async fn follow(scope: Scope, api: Api, publisher: Arc<Publisher>) {
    let mut watcher = Watcher { scope, api, publisher, backoff: Backoff::default() };
    loop {
        // Every failure leads to a new list. Ours are small, and a server that was restored from
        // a backup would accept our resource version and then stay silent.
        let Err(error) = watcher.list_and_watch().await;
        watcher.api.hang_up(&error);
        // 410 only says that our resource version has aged.
        if error.status() != Some(StatusCode::GONE) {
            watcher.publisher.set_health(&watcher.scope, Health::Failing(error.to_string()));
        }
        watcher.backoff.pause().await;
    }
}

impl Watcher {
    async fn list_and_watch(&mut self) -> Result<Infallible, ApiError> {
        let list: List = self.api.get(&self.call("list", self.scope.path())).await?;
        let slices = list.items.into_iter().flatten().map(Into::into).collect();
        self.publisher.apply(&self.scope, Change::Listed(slices));
        let mut version = list.metadata.resource_version;
        loop {
            self.watch(&mut version).await?;
            if !self.backoff.is_steady() {
                self.backoff.pause().await;
            }
        }
    }

    /// Returns when the server ends the watch in good order.
    async fn watch(&mut self, version: &mut String) -> Result<(), ApiError> {
        let seconds = rand::random_range(WATCH_SECONDS);
        let path = format!(
            "{}&watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}",
            self.scope.path(),
            escape(version)
        );
        let call = self.call("watch", path);
        let mut lines = Lines::new(self.api.open(&call).await?);
        let deadline = Instant::now() + Duration::from_secs(seconds) + GRACE;
        self.publisher.set_health(&self.scope, Health::Watching);
        self.backoff.working();
        loop {
            let event = match timeout_at(deadline, lines.next()).await {
                Ok(Ok(Some(line))) => serde_json::from_slice(&line).map_err(HttpError::from),
                Ok(Ok(None)) => return Ok(()),
                Ok(Err(error)) => Err(error),
                Err(_) => Err(HttpError::Silent),
            };
            match event.map_err(|error| self.api.broken(error))? {
                Event::Added(object) | Event::Modified(object) => {
                    version.clone_from(&object.metadata.resource_version);
                    self.publisher.apply(&self.scope, Change::Applied(object.into()));
                }
                Event::Deleted(Object { metadata, .. }) => {
                    *version = metadata.resource_version;
                    self.publisher.apply(&self.scope, Change::Deleted { name: metadata.name });
                }
                Event::Bookmark(object) => *version = object.metadata.resource_version,
                Event::Error(status) => return Err(self.api.refusal(&call, status)),
            }
        }
    }

    fn call(&self, verb: &str, path: String) -> Call {
        let namespace = &self.scope.namespace;
        let action = format!("{verb} endpointslices.discovery.k8s.io in namespace {namespace}");
        Call { path, action }
    }
}
