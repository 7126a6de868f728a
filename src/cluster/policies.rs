//! Watches network policies for changes. A policy can need to see a pod's next lookup, as Cilium's `toFQDNs` does.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::marker::PhantomData;
use std::sync::Arc;

use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::Resource;
use kube::core::{NamespaceResourceScope, ObjectMeta};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tracing::{info, warn};

use super::api::ApiServer;
use super::follow::{Change, Selector, Subscriber, WatchState, follow};
use super::partial::Named;

/// The pods that a change may bear on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PolicyChange {
    Namespace(String),
    All,
}

/// Watches until it is dropped.
pub struct PolicyWatch {
    shared: Arc<Shared>,
    _tasks: JoinSet<()>,
}

struct Shared {
    notify: Box<dyn Fn(PolicyChange) + Send + Sync>,
    /// One for each kind. A kind that the cluster lacks counts as watched.
    states: Mutex<[WatchState; 3]>,
}

impl PolicyWatch {
    pub(super) fn start(
        server: &Arc<ApiServer>,
        notify: impl Fn(PolicyChange) + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new(Shared { notify: Box::new(notify), states: Mutex::default() });
        let mut tasks = JoinSet::new();
        tasks.spawn(Events::<NetworkPolicy>::follow(server.clone(), shared.clone(), 0));
        tasks.spawn(Events::<CiliumPolicy<false>>::follow(server.clone(), shared.clone(), 1));
        tasks.spawn(Events::<CiliumPolicy<true>>::follow(server.clone(), shared.clone(), 2));
        Self { shared, _tasks: tasks }
    }

    /// The reason that changes are not being seen, if there is one.
    pub fn trouble(&self) -> Option<String> {
        let states = self.shared.states.lock();
        let is_starting = states.contains(&WatchState::Starting);
        failure(&*states).or(is_starting.then_some("waiting for the API server")).map(Into::into)
    }
}

fn failure(states: &[WatchState]) -> Option<&str> {
    states.iter().find_map(|state| match state {
        WatchState::Failing(cause) => Some(cause.as_str()),
        _ => None,
    })
}

impl Shared {
    fn set_state(&self, index: usize, state: WatchState) {
        let mut states = self.states.lock();
        let was_failing = failure(&*states).is_some();
        states[index] = state;
        match failure(&*states) {
            Some(cause) if !was_failing => warn!(
                "cannot watch network policies: {cause}; until that ends, pods keep their cached answers when a policy changes"
            ),
            None if was_failing => info!("network policies are watched again"),
            _ => {}
        }
    }
}

/// What is read of a policy.
struct Policy {
    /// A hash of its UID.
    id: u64,
    /// Rises when the rules change, but not when Cilium writes the status.
    generation: Option<i64>,
    namespace: Option<String>,
}

impl<K: Resource<DynamicType = ()>> From<Named<K>> for Policy {
    fn from(object: Named<K>) -> Self {
        let (metadata, mut hasher) = (object.meta(), DefaultHasher::new());
        metadata.uid.hash(&mut hasher);
        let namespace = metadata.namespace.clone().filter(|it| !it.is_empty());
        Self { id: hasher.finish(), generation: metadata.generation, namespace }
    }
}

/// The policies of one kind.
#[derive(Default)]
struct Known {
    generations: HashMap<u64, Option<i64>>,
    history: History,
}

/// What has happened since the last list.
#[derive(Default, PartialEq)]
enum History {
    /// This is the first attempt.
    #[default]
    Nothing,
    /// No watch has opened. The list may be repeated for as long as the watch is refused.
    Unwatched,
    Watched,
}

impl Known {
    fn apply(&mut self, change: Change<Policy>) -> Option<PolicyChange> {
        let policy = match change {
            Change::Listed(all) => {
                let listed = all.iter().map(|it| (it.id, it.generation)).collect();
                let is_different =
                    std::mem::replace(&mut self.generations, listed) != self.generations;
                return match std::mem::replace(&mut self.history, History::Unwatched) {
                    History::Nothing => None,
                    History::Unwatched => is_different.then_some(PolicyChange::All),
                    History::Watched => Some(PolicyChange::All),
                };
            }
            Change::Applied(policy) => {
                let before = self.generations.insert(policy.id, policy.generation).flatten();
                if before.is_some() && before == policy.generation {
                    return None;
                }
                policy
            }
            Change::Deleted(policy) => {
                self.generations.remove(&policy.id);
                policy
            }
        };
        Some(policy.namespace.map_or(PolicyChange::All, PolicyChange::Namespace))
    }

    /// Pods go on caching while the watch fails, so whatever a later list finds counts as a change.
    fn note_failure(&mut self) {
        if self.history == History::Nothing {
            self.history = History::Unwatched;
        }
    }
}

struct Events<K> {
    shared: Arc<Shared>,
    index: usize,
    known: Mutex<Known>,
    kind: PhantomData<K>,
}

impl<K> Events<K>
where
    Self: Subscriber,
{
    async fn follow(server: Arc<ApiServer>, shared: Arc<Shared>, index: usize) {
        let events = Self { shared, index, known: Mutex::default(), kind: PhantomData };
        follow(server, Selector::default(), events).await;
    }
}

impl<K> Subscriber for Events<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Send
        + Sync
        + 'static,
{
    type Object = Named<K>;
    type Kept = Policy;
    const IS_OPTIONAL: bool = true;

    fn note_absence(&self) {
        self.known.lock().note_failure();
        self.shared.set_state(self.index, WatchState::Watching);
    }

    async fn apply(&self, change: Change<Policy>) {
        let change = self.known.lock().apply(change);
        change.into_iter().for_each(&self.shared.notify);
    }

    async fn set_state(&self, state: WatchState) {
        match state {
            WatchState::Watching => self.known.lock().history = History::Watched,
            _ => self.known.lock().note_failure(),
        }
        self.shared.set_state(self.index, state);
    }
}

#[derive(Clone, Debug)]
struct CiliumPolicy<const IS_CLUSTERWIDE: bool>(ObjectMeta);

impl<const IS_CLUSTERWIDE: bool> Resource for CiliumPolicy<IS_CLUSTERWIDE> {
    type DynamicType = ();
    /// A cluster-scoped kind has the same URL path as a namespaced kind in all namespaces, so this suits both.
    type Scope = NamespaceResourceScope;

    fn kind(_: &()) -> Cow<'_, str> {
        if IS_CLUSTERWIDE { "CiliumClusterwideNetworkPolicy" } else { "CiliumNetworkPolicy" }.into()
    }

    fn group(_: &()) -> Cow<'_, str> {
        "cilium.io".into()
    }

    fn version(_: &()) -> Cow<'_, str> {
        "v2".into()
    }

    fn plural(_: &()) -> Cow<'_, str> {
        if IS_CLUSTERWIDE { "ciliumclusterwidenetworkpolicies" } else { "ciliumnetworkpolicies" }
            .into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.0
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(generation: i64) -> Change<Policy> {
        Change::Listed(vec![Policy { id: 1, generation: Some(generation), namespace: None }])
    }

    #[test]
    fn a_list_is_a_change_only_if_events_may_have_been_missed() {
        let mut known = Known::default();
        assert_eq!(known.apply(list(1)), None);
        // The watch is refused, so lists repeat.
        known.note_failure();
        assert_eq!(known.apply(list(1)), None);
        assert_eq!(known.apply(list(2)), Some(PolicyChange::All));
        known.history = History::Watched;
        assert_eq!(known.apply(list(2)), Some(PolicyChange::All));

        let mut late = Known::default();
        late.note_failure();
        assert_eq!(late.apply(list(1)), Some(PolicyChange::All));
    }
}
