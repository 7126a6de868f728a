//! What became of pods' queries and how long they waited, for each Kubernetes namespace.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use foldhash::HashMap;

use crate::metrics::{DURATION_BUCKETS, FIRST_BUCKET, milliseconds};
use crate::pods::kernel::Time;
use crate::pods::kernel::layout::PodSerial;
use crate::pods::status::{NamespaceQueries, PodQueries, QueryCounts};

/// Bounds the metrics' cardinality, since each namespace has about 25 series. Further namespaces share one label.
const MAX_NAMESPACES: usize = 64;
/// No namespace can have these names.
pub const UNKNOWN_NAMESPACE: &str = "_unknown";
const OTHER_NAMESPACE: &str = "_other";
/// A namespace keeps its series for this long without a pod, as between the runs of a CronJob.
const MAX_IDLE: Duration = Duration::from_secs(3600);
const WINDOW: Duration = Duration::from_secs(60);
/// The granularity of the sliding window, which may therefore be this much shorter than a minute.
const SLOT: Duration = Duration::from_secs(1);
/// A wait is slow above this, as in the alert `SidecarDNSUpstreamSlow`.
const SLOW: Duration = Duration::from_millis(512);

/// A namespace's figures since the server started, for the metrics.
#[derive(Default, Clone)]
pub struct Totals {
    pub counts: QueryCounts,
    /// By the buckets of [`crate::metrics::duration_bounds`]. The kernel's replies are in the first.
    pub waits: [u64; DURATION_BUCKETS + 1],
    pub waited: Duration,
}

/// The queries of some span of time.
#[derive(Default)]
struct Period {
    counts: QueryCounts,
    /// How many waits were measured. Replies from the kernel have none.
    waits: u64,
    slow_waits: u64,
    waited: Duration,
    longest_wait: Duration,
}

#[derive(Default)]
struct NamespaceUsage {
    totals: Totals,
    /// The oldest first.
    slots: VecDeque<(Time, Period)>,
    pods: usize,
    last_pod_left: Time,
}

#[derive(Default)]
pub struct Usage {
    namespaces: BTreeMap<String, NamespaceUsage>,
    /// Each pod's key in `namespaces`.
    labels: HashMap<PodSerial, String>,
}

impl NamespaceUsage {
    fn slot(&mut self, now: Time) -> &mut Period {
        if self.slots.back().is_none_or(|(start, _)| now.since(*start) >= SLOT) {
            self.slots.retain(|(start, _)| now.since(*start) < WINDOW);
            self.slots.push_back((now, Period::default()));
        }
        &mut self.slots.back_mut().expect("there is one now").1
    }

    fn last_minute(&self, now: Time) -> impl Iterator<Item = &Period> {
        self.slots.iter().filter(move |(start, _)| now.since(*start) < WINDOW).map(|it| &it.1)
    }
}

fn sum<'a>(periods: impl Iterator<Item = &'a Period>) -> PodQueries {
    let mut sum = Period::default();
    for period in periods {
        sum.counts += period.counts;
        sum.waits += period.waits;
        sum.slow_waits += period.slow_waits;
        sum.waited += period.waited;
        sum.longest_wait = sum.longest_wait.max(period.longest_wait);
    }
    let has_waits = sum.waits > 0;
    PodQueries {
        counts: sum.counts,
        slow: sum.slow_waits,
        mean_wait_ms: has_waits.then(|| milliseconds(sum.waited.div_f64(sum.waits as f64))),
        max_wait_ms: has_waits.then(|| milliseconds(sum.longest_wait)),
    }
}

impl Usage {
    /// Adds a pod, or moves it to its namespace once that is known.
    pub fn add_pod(&mut self, pod: PodSerial, namespace: Option<&str>, now: Time) {
        self.remove_pod(pod, now);
        self.namespaces.retain(|_, it| it.pods > 0 || now.since(it.last_pod_left) < MAX_IDLE);
        let has_room = self.namespaces.len() < MAX_NAMESPACES;
        let label = match namespace {
            Some(name) if has_room || self.namespaces.contains_key(name) => name,
            Some(_) => OTHER_NAMESPACE,
            None => UNKNOWN_NAMESPACE,
        };
        self.namespaces.entry(label.into()).or_default().pods += 1;
        self.labels.insert(pod, label.into());
    }

    pub fn remove_pod(&mut self, pod: PodSerial, now: Time) {
        if let Some(namespace) = self.of(pod) {
            (namespace.pods, namespace.last_pod_left) = (namespace.pods - 1, now);
        }
        self.labels.remove(&pod);
    }

    fn of(&mut self, pod: PodSerial) -> Option<&mut NamespaceUsage> {
        self.namespaces.get_mut(self.labels.get(&pod)?)
    }

    pub fn count(&mut self, pod: PodSerial, counts: QueryCounts, now: Time) {
        let Some(namespace) = self.of(pod) else { return };
        namespace.totals.counts += counts;
        namespace.totals.waits[0] += counts.kernel;
        namespace.slot(now).counts += counts;
    }

    pub fn note_wait(&mut self, pod: PodSerial, wait: Duration, now: Time) {
        let Some(namespace) = self.of(pod) else { return };
        let bucket = (0..DURATION_BUCKETS).take_while(|step| wait > FIRST_BUCKET * (1 << step));
        namespace.totals.waits[bucket.count()] += 1;
        namespace.totals.waited += wait;
        let slot = namespace.slot(now);
        slot.waits += 1;
        slot.slow_waits += u64::from(wait > SLOW);
        slot.waited += wait;
        slot.longest_wait = slot.longest_wait.max(wait);
    }

    pub fn totals(&self) -> BTreeMap<String, Totals> {
        self.namespaces.iter().map(|(name, it)| (name.clone(), it.totals.clone())).collect()
    }

    pub fn last_minute(&self, now: Time) -> PodQueries {
        sum(self.namespaces.values().flat_map(|it| it.last_minute(now)))
    }

    /// Leaves out the namespaces that had no queries.
    pub fn last_minute_by_namespace(&self, now: Time) -> Vec<NamespaceQueries> {
        let used = self.namespaces.iter().filter(|(_, it)| it.last_minute(now).next().is_some());
        let row = |(name, it): (&String, &NamespaceUsage)| NamespaceQueries {
            namespace: name.clone(),
            last_minute: sum(it.last_minute(now)),
        };
        used.map(row).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Time {
        Time((1_000_000 + seconds) * 1_000_000_000)
    }

    #[test]
    fn labels_are_bounded_and_a_namespace_without_pods_gives_its_label_up() {
        let mut usage = Usage::default();
        for pod in 0..1000 {
            usage.add_pod(PodSerial(pod), Some(&format!("n{pod}")), at(0));
            usage.count(PodSerial(pod), QueryCounts { kernel: 1, ..Default::default() }, at(0));
        }
        let totals = usage.totals();
        assert_eq!(
            (totals.len(), totals[OTHER_NAMESPACE].counts.kernel),
            (MAX_NAMESPACES + 1, 1000 - 64)
        );
        (0..2).for_each(|pod| usage.remove_pod(PodSerial(pod), at(0)));
        usage.add_pod(PodSerial(2000), Some("early"), at(3599));
        usage.add_pod(PodSerial(2001), Some("late"), at(3600));
        let has = |name| usage.totals().contains_key(name);
        assert_eq!(["n0", "n2", "early", "late"].map(has), [false, true, false, true]);
    }

    #[test]
    fn the_last_minute_forgets_and_the_totals_do_not() {
        let (mut usage, pod) = (Usage::default(), PodSerial(1));
        usage.add_pod(pod, None, at(0));
        for (second, wait) in [(0, 5000), (30, 600), (40, 1), (50, 2)] {
            usage.note_wait(pod, Duration::from_millis(wait), at(second));
        }
        let minute = usage.last_minute(at(70));
        assert_eq!(
            (minute.slow, minute.mean_wait_ms, minute.max_wait_ms),
            (1, Some(201.0), Some(600.0))
        );
        assert!(usage.last_minute_by_namespace(at(110)).is_empty());
        let waits = usage.totals()[UNKNOWN_NAMESPACE].waits;
        assert_eq!([2, 3, 12, 15].map(|bucket| waits[bucket]), [1; 4]);
    }
}
