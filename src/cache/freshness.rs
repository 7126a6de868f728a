//! Works out which cached answers a change to a Service invalidates, for `service_watch`.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use foldhash::quality::RandomState;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use crate::corefile::Zones;
use crate::wire::{Answer, NameRef, Question, Rcode, RecordType, Sections};

/// The cap on a TTL, in seconds, while a change could go unseen.
const UNWATCHED_TTL: u32 = 5;
/// Extra time for CoreDNS to see a change too, and for its rounding of TTLs.
const SLACK: Duration = Duration::from_secs(2);
/// The TTL in most clusters. Changes are remembered for at least this long, even if no answer has had such a TTL.
const USUAL_TTL: u32 = 30;
const MAX_TTL: u32 = 3600;

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// The hash of a Service or a namespace. A collision only invalidates an answer early.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Subject(u32);

impl Subject {
    pub fn new(namespace: &[u8], service: Option<&[u8]>) -> Self {
        Self(HASHER.hash_one((namespace, service)) as u32)
    }

    /// The Services of this name in all namespaces.
    pub fn namesakes(service: &[u8]) -> Self {
        Self::new(b"", Some(service))
    }

    /// The subject of `NAMESPACE.svc.ZONE`, or of a name at or below `SERVICE.NAMESPACE.svc.ZONE`.
    fn of(name: NameRef<'_>, zones: &Zones) -> Option<Self> {
        let depth = name.labels().count() - zones.closest(name)?.1.labels().count();
        let label = |from_zone: usize| name.labels().nth(depth.checked_sub(from_zone)?);
        label(1).filter(|it| *it == b"svc")?;
        Some(Self::new(label(2)?, label(3)))
    }
}

/// The Services or namespaces that one answer depends on.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Subjects {
    #[default]
    None,
    Few([Subject; 2]),
    Many,
}

impl Subjects {
    pub(super) fn with(self, new: Subject) -> Self {
        match self {
            Self::None => Self::Few([new; 2]),
            Self::Few(known) if known.contains(&new) => self,
            Self::Few([first, second]) if first == second => Self::Few([first, new]),
            _ => Self::Many,
        }
    }

    pub fn meet(self, changed: &HashSet<Subject>) -> bool {
        match self {
            Self::None => false,
            Self::Few(few) => few.iter().any(|it| changed.contains(it)),
            Self::Many => true,
        }
    }
}

pub enum Outdated {
    /// Answers about these are wrong, and must go.
    These(HashSet<Subject>),
    /// Changes may have been missed. All answers about Services expire, but may still be served stale.
    All,
}

/// A cache that must be told when its answers are out of date.
pub trait Holder: Send + Sync {
    fn forget(&self, outdated: &Outdated);
}

/// The Services that have changed lately in one cluster. Nothing is stored for unchanged ones.
#[derive(Default)]
pub struct Changes {
    state: Mutex<State>,
    holders: Mutex<Vec<Weak<dyn Holder>>>,
}

#[derive(Default)]
struct State {
    /// No change has been missed since then.
    watched_since: Option<Instant>,
    changed: HashMap<Subject, Instant>,
    /// The changes that the holders have not been told of yet.
    untold: HashSet<Subject>,
    longest_ttl: u32,
}

impl State {
    /// Whether `subject` changed so recently that a CoreDNS replica's own cache may still have the old answer.
    fn is_unsettled(&self, subject: &Subject, now: Instant) -> bool {
        let pause = Duration::from_secs(self.longest_ttl.into()) + SLACK;
        self.changed.get(subject).is_some_and(|changed| now < *changed + pause)
    }
}

impl Changes {
    pub fn add_holder(&self, holder: Weak<dyn Holder>) {
        let mut holders = self.holders.lock();
        holders.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&holder));
        holders.push(holder);
    }

    pub fn note(&self, subject: Subject, now: Instant) {
        let mut state = self.state.lock();
        state.changed.insert(subject, now);
        state.untold.insert(subject);
    }

    /// Notes that a CoreDNS replica may cache an answer for `ttl`, even if the answers seen so far had shorter TTLs.
    pub fn note_ttl(&self, ttl: Duration) {
        let mut state = self.state.lock();
        state.longest_ttl = state.longest_ttl.max(ttl.as_secs().min(MAX_TTL.into()) as u32);
    }

    /// Passes on the pending changes in one batch, since each call makes the holders scan all their entries.
    pub fn tell_holders(&self, now: Instant) {
        let untold = {
            let mut state = self.state.lock();
            let memory = Duration::from_secs(state.longest_ttl.max(USUAL_TTL).into()) + SLACK;
            state.changed.retain(|_, changed| now < *changed + memory);
            let kept = state.changed.len();
            state.changed.shrink_to(2 * kept);
            std::mem::take(&mut state.untold)
        };
        if !untold.is_empty() {
            self.tell(&Outdated::These(untold));
        }
    }

    pub fn set_watched(&self, is_watched: bool) {
        if is_watched {
            self.state.lock().watched_since.get_or_insert_with(Instant::now);
            return;
        }
        let was_watched = self.state.lock().watched_since.take().is_some();
        if was_watched {
            self.expire_all();
        }
    }

    /// Notes that a watch has restarted and may have missed events, as after 410 Gone.
    pub fn note_skip(&self) {
        if let Some(since) = &mut self.state.lock().watched_since {
            *since = Instant::now();
        }
        self.expire_all();
    }

    pub fn expire_all(&self) {
        self.tell(&Outdated::All);
    }

    fn tell(&self, outdated: &Outdated) {
        let holders = self.holders.lock().clone();
        holders.iter().filter_map(Weak::upgrade).for_each(|holder| holder.forget(outdated));
    }

    pub fn is_watched(&self) -> bool {
        self.watched_since().is_some()
    }

    pub fn watched_since(&self) -> Option<Instant> {
        self.state.lock().watched_since
    }

    pub fn lately_changed(&self) -> usize {
        self.state.lock().changed.len()
    }
}

/// One block's `service_watch`.
pub struct Freshness {
    pub zones: Zones,
    pub changes: Arc<Changes>,
}

impl Freshness {
    /// The subject of a negative answer that the watch can invalidate. Such an answer may keep its whole TTL.
    pub(super) fn watched_denial(
        &self,
        question: &Question,
        answer: Answer<'_>,
    ) -> Option<Subject> {
        // After a CNAME, the negative answer is about the target, which may be outside the cluster.
        if !answer.rcode.is_conclusive() || answer.counts.answer > 0 {
            return None;
        }
        let name = question.name.view();
        let depth = name.labels().count() - self.zones.closest(name)?.1.labels().count();
        let subject = match name.labels().nth(depth.checked_sub(1)?)? {
            b"pod" => None,
            // This is also CoreDNS's reply for an ExternalName whose target is a Service that does not exist yet.
            b"svc"
                if depth == 3
                    && answer.rcode == Rcode::NOERROR
                    && question.record_type == RecordType::A =>
            {
                None
            }
            // The endpoints of a Service that is not headless have names too, and no watch sees them appear.
            b"svc" if depth == 4 && name.labels().next().is_some_and(is_like_an_endpoint) => None,
            b"svc" => Subject::of(name, &self.zones),
            // Only a `rewrite` in CoreDNS can lead from here to a Service, and most keep the first label.
            _ => name.labels().next().map(Subject::namesakes),
        };
        subject.filter(|_| self.changes.is_watched())
    }

    pub(super) fn subjects(&self, name: NameRef<'_>, answer: Answer<'_>) -> Subjects {
        let subject = |name: NameRef<'_>| Subject::of(name, &self.zones);
        let has_targets = answer.types().any(|it| !matches!(it, RecordType::A | RecordType::AAAA));
        let records = has_targets.then(|| Sections::decode(name, answer)).flatten();
        let targets =
            records.iter().flat_map(|it| &it.answer).filter_map(|it| subject(it.target()?.view()));
        targets.chain(subject(name)).fold(Subjects::None, Subjects::with)
    }

    /// The longest that this answer may be cached, in seconds.
    pub(super) fn limit(
        &self,
        name: NameRef<'_>,
        answer: Answer<'_>,
        subjects: Subjects,
        now: Instant,
    ) -> u32 {
        // An event does not list a Service's addresses, so nothing could invalidate a negative reverse answer.
        if name.is_reverse() && answer.counts.answer == 0 {
            return 0;
        } else if subjects == Subjects::None {
            return u32::MAX;
        }
        let mut state = self.changes.state.lock();
        if self.zones.contains(name) {
            state.longest_ttl = state.longest_ttl.max(answer.least_ttl().unwrap_or(0).min(MAX_TTL));
        }
        match subjects {
            Subjects::Few(few) if few.iter().any(|it| state.is_unsettled(it, now)) => 0,
            Subjects::Few(_) if state.watched_since.is_some() => u32::MAX,
            _ => UNWATCHED_TTL,
        }
    }
}

/// Whether the label looks like a StatefulSet's pod, such as `db-1`, or an address with dashes.
fn is_like_an_endpoint(label: &[u8]) -> bool {
    let last_dash = label.iter().rposition(|&byte| byte == b'-');
    last_dash.is_some_and(|at| label[at + 1..].iter().all(u8::is_ascii_hexdigit))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::name;

    #[test]
    fn a_name_is_about_its_service_or_its_namespace() {
        let zones = Zones::from_iter([name("c.local")]);
        let (web, shop) = (Subject::new(b"shop", Some(b"web")), Subject::new(b"shop", None));
        for (text, expected) in [
            ("web.shop.svc.c.local", Some(web)),
            ("_http._tcp.web.shop.svc.c.local", Some(web)),
            ("shop.svc.c.local", Some(shop)),
            ("svc.c.local", None),
            ("c.local", None),
            ("192-0-2-1.shop.pod.c.local", None),
            ("web.shop.svc.other.local", None),
        ] {
            assert_eq!(Subject::of(name(text).view(), &zones), expected, "{text}");
        }
    }

    #[test]
    fn the_watch_does_not_vouch_for_the_denial_of_an_endpoint_s_name() {
        let freshness =
            Freshness { zones: Zones::from_iter([name("c.local")]), changes: Arc::default() };
        freshness.changes.set_watched(true);
        for (text, is_watched) in [
            ("db-1.db.shop.svc.c.local", false),
            ("192-0-2-1.db.shop.svc.c.local", false),
            ("2001-db8--a.db.shop.svc.c.local", false),
            ("db-1.shop.svc.c.local", true),
            ("my-site.com.shop.svc.c.local", true),
            ("db-1.example.com.shop.svc.c.local", true),
        ] {
            let question = Question::probe(name(text), RecordType::A, true);
            let subject = freshness.watched_denial(&question, Answer::empty(Rcode::NXDOMAIN));
            assert_eq!(subject.is_some(), is_watched, "{text}");
        }
    }

    #[test]
    fn a_replica_s_cache_time_holds_a_change_unsettled_whatever_ttls_were_seen() {
        let (changes, start, shop) =
            (Changes::default(), Instant::now(), Subject::new(b"shop", None));
        changes.note_ttl(Duration::from_secs(30));
        changes.note(shop, start);
        let is_unsettled = |seconds| {
            changes.state.lock().is_unsettled(&shop, start + Duration::from_secs(seconds))
        };
        assert_eq!([31, 32].map(is_unsettled), [true, false]);
    }

    #[test]
    fn a_change_is_forgotten_once_no_cache_can_have_the_old_answer() {
        let (changes, start) = (Changes::default(), Instant::now());
        changes.note(Subject::new(b"shop", None), start);
        let counts = [31, 32].map(|seconds| {
            changes.tell_holders(start + Duration::from_secs(seconds));
            changes.lately_changed()
        });
        assert_eq!(counts, [1, 0]);
    }
}
