//! Follows the ConfigMap that holds CoreDNS's Corefile, for `search_shortcut`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::ObjectMeta;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::sync::watch::Sender;

use super::api::ApiServer;
use super::follow::{Change, Selector, Subscriber, WatchState, follow};
use super::names::object_name;
use super::partial::{Part, Partial};

/// `NAMESPACE/NAME`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigMapName {
    namespace: String,
    name: String,
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a ConfigMap's NAMESPACE/NAME, such as kube-system/coredns")]
pub struct ConfigMapNameError(String);

impl FromStr for ConfigMapName {
    type Err = ConfigMapNameError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (namespace, name) = text.split_once('/').unwrap_or_default();
        // Unlike a Service's name, a ConfigMap's may have dots.
        let mut labels = name.split('.').chain([namespace]);
        match labels.all(|it| object_name(it).is_ok()) {
            true => Ok(Self { namespace: namespace.into(), name: name.into() }),
            false => Err(ConfigMapNameError(text.into())),
        }
    }
}

impl fmt::Display for ConfigMapName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Default, Clone)]
pub struct CorefileView {
    /// `None` if the ConfigMap does not exist, or has no key `Corefile`.
    pub corefile: Option<Arc<Revision>>,
    pub has_listed: bool,
    /// When the last watch closed, if none is open now.
    pub closed_since: Option<Instant>,
    pub trouble: Option<String>,
}

/// The Corefile between two edits.
pub struct Revision {
    pub text: String,
    /// When it was last written, by the API server's clock.
    written: Option<Timestamp>,
    seen: Instant,
    age_when_seen: Duration,
}

impl Revision {
    /// The time since the edit that made it.
    pub fn age(&self) -> Duration {
        self.age_when_seen.saturating_add(self.seen.elapsed())
    }
}

/// Publishes the ConfigMap's Corefile, for ever.
pub async fn follow_corefile(
    server: Arc<ApiServer>,
    name: ConfigMapName,
    view: Sender<CorefileView>,
) {
    let fields = Some(format!("metadata.name={}", name.name));
    let selector = Selector { namespace: Some(name.namespace), labels: None, fields };
    follow(server, selector, Publisher(view)).await
}

struct Publisher(Sender<CorefileView>);

impl Subscriber for Publisher {
    type Object = Partial<ConfigMap, CorefileMap>;
    type Kept = CorefileMap;

    fn note_gap(&self) {
        self.0.send_modify(|view| _ = view.closed_since.get_or_insert_with(Instant::now));
    }

    async fn apply(&self, change: Change<CorefileMap>) {
        self.0.send_modify(|view| view.apply(change));
    }

    async fn set_state(&self, state: WatchState) {
        self.0.send_modify(|view| match state {
            WatchState::Failing(cause) => view.trouble = Some(cause),
            _ => (view.closed_since, view.trouble) = (None, None),
        });
    }
}

impl CorefileView {
    fn apply(&mut self, change: Change<CorefileMap>) {
        let is_first = !std::mem::replace(&mut self.has_listed, true);
        let (object, is_event) = match change {
            Change::Listed(mut all) => (all.pop(), false),
            Change::Applied(object) => (Some(object), true),
            Change::Deleted(_) => (None, true),
        };
        let Some(CorefileMap { text: Some(text), written }) = object else {
            self.corefile = None;
            return;
        };
        // Between two lists, an edit may have been made and undone.
        let is_unchanged = |old: &Arc<Revision>| {
            old.text == text && (is_event || written.is_some() && written == old.written)
        };
        if !self.corefile.as_ref().is_some_and(is_unchanged) {
            // Comparing two machines' clocks is the last resort, for an edit that was made before the watch started.
            let age =
                written.filter(|_| is_first).and_then(|it| SystemTime::from(it).elapsed().ok());
            let (seen, age_when_seen) = (Instant::now(), age.unwrap_or_default());
            self.corefile = Some(Arc::new(Revision { text, written, seen, age_when_seen }));
        }
    }
}

/// A ConfigMap without its other keys, of which it may have a hundred thousand.
#[derive(Clone, Debug)]
struct CorefileMap {
    text: Option<String>,
    /// The latest time in `managedFields` of any manager that owns the key `Corefile`.
    written: Option<Timestamp>,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    data: Option<Data>,
}

#[derive(Deserialize)]
struct Data {
    #[serde(rename = "Corefile")]
    corefile: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    resource_version: Option<String>,
    #[serde(default)]
    managed_fields: Vec<Manager>,
}

#[derive(Deserialize)]
struct Manager {
    time: Option<String>,
    #[serde(rename = "fieldsV1")]
    fields: Option<ManagedFields>,
}

#[derive(Deserialize)]
struct ManagedFields {
    #[serde(rename = "f:data")]
    data: Option<ManagedKeys>,
}

#[derive(Deserialize)]
struct ManagedKeys {
    #[serde(rename = "f:Corefile")]
    corefile: Option<IgnoredAny>,
}

impl Part for CorefileMap {
    type Object = Object;
    const IS_IN_METADATA: bool = false;

    fn split(Object { metadata, data }: Object) -> (ObjectMeta, Self) {
        let Metadata { resource_version, managed_fields } = metadata;
        let times = managed_fields.into_iter().filter_map(|manager| {
            manager.fields?.data?.corefile?;
            manager.time?.parse().ok()
        });
        let part = Self { written: times.max(), text: data.and_then(|it| it.corefile) };
        (ObjectMeta { resource_version, ..ObjectMeta::default() }, part)
    }
}

impl From<Partial<ConfigMap, Self>> for CorefileMap {
    fn from(object: Partial<ConfigMap, Self>) -> Self {
        object.part
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const LONG_AGO: &str = "2020-01-01T00:00:00Z";

    fn object(text: &str, key: &str, time: &str) -> CorefileMap {
        let managers = json!([{ "time": time, "fieldsV1": { "f:data": { key: {} } } }]);
        let object =
            json!({ "metadata": { "managedFields": managers }, "data": { "Corefile": text } });
        CorefileMap::split(serde_json::from_value(object).unwrap()).1
    }

    #[test]
    fn a_corefile_is_old_only_if_no_edit_can_have_been_missed() {
        let old = |text| object(text, "f:Corefile", LONG_AGO);
        let list = |object| Change::Listed(vec![object]);
        let cases = [
            (vec![list(old("a"))], true),
            (vec![list(object("a", "f:Other", LONG_AGO))], false),
            (vec![list(object("a", "f:Corefile", "9000-01-01T00:00:00Z"))], false),
            (vec![list(old("a")), list(old("a"))], true),
            (vec![list(old("a")), list(object("a", "f:Corefile", "2020-01-02T00:00:00Z"))], false),
            (vec![list(old("a")), Change::Applied(old("a"))], true),
            (vec![list(old("a")), Change::Applied(old("b"))], false),
            (vec![list(old("a")), Change::Deleted(old("a")), Change::Applied(old("a"))], false),
        ];
        for (index, (changes, is_old)) in cases.into_iter().enumerate() {
            let mut view = CorefileView::default();
            changes.into_iter().for_each(|change| view.apply(change));
            assert_eq!(view.corefile.unwrap().age().as_secs() > 3600, is_old, "case {index}");
        }
    }
}
