//! The task that reads the program's events. It also gives the heartbeat, so that stops if it is stuck.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::io::unix::AsyncFd;
use tokio::task::yield_now;
use tokio::time::timeout;

use super::PodCache;
use super::layout::monotonic_ns;

/// For this long after a heartbeat, the program hands queries to a server that may have hung.
const HEARTBEAT_LIFE: Duration = Duration::from_millis(200);
const IDLE_PAUSE: Duration = Duration::from_millis(50);
const BUSY_PAUSE: Duration = Duration::from_millis(10);
/// With this many events in a [`BUSY_PAUSE`], replies no longer wake us.
const BUSY_EVENTS: usize = 6;
/// Events between two heartbeats, and before other tasks get a turn.
const BATCH: usize = 128;
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Returns once the program is being taken off the pods.
pub async fn run(cache: Arc<PodCache>, events: AsyncFd<OwnedFd>) {
    let [mut refresh, mut sweep, mut window, mut rescue] =
        [REFRESH_INTERVAL, SWEEP_INTERVAL, BUSY_PAUSE, BUSY_PAUSE].map(Every::new);
    let (mut lately, mut is_busy, mut is_waiting) = (0, false, false);
    while cache.attacher.lock().is_some() {
        let count = {
            let mut state = cache.state.lock();
            if !cache.is_stopping.load(Relaxed) {
                let until = monotonic_ns() + HEARTBEAT_LIFE.as_nanos() as u64;
                cache.shared.alive_until_ns.store(until, Relaxed);
            }
            let count = state.read_events(&cache, BATCH);
            if refresh.is_due() {
                state.views.refresh();
                let ready = state.views.intercepted.ready_endpoints();
                state.outage.has_no_endpoint = ready.as_ref().is_some_and(Vec::is_empty);
                if state.replicas.set_ready(ready.unwrap_or_default()) {
                    state.pods.values_mut().for_each(|pod| pod.retries.forget_path());
                }
            }
            // A query whose reply is still in the ring would look lost, but a flood must not hold up the others.
            rescue.interval = if count < BATCH { BUSY_PAUSE } else { IDLE_PAUSE };
            if rescue.is_due() && !cache.is_stopping.load(Relaxed) {
                is_waiting = state.ask_again();
                state.survey_if_due(&cache);
                state.look_for_outage(&cache);
            }
            if sweep.is_due() {
                state.remove_ended_entries();
                state.forget_lost_queries();
            }
            count
        };
        lately += count;
        is_busy |= lately >= BUSY_EVENTS;
        if window.is_due() {
            is_busy = std::mem::take(&mut lately) >= BUSY_EVENTS;
        }
        let was_asleep = cache.shared.is_asleep.swap((!is_busy).into(), Relaxed) != 0;
        // A reply that came just before we fell asleep has not woken us.
        let pause = if is_busy || is_waiting || !was_asleep { BUSY_PAUSE } else { IDLE_PAUSE };
        if count == BATCH {
            yield_now().await;
        } else if let Ok(Ok(mut ready)) = timeout(pause, events.readable()).await {
            ready.clear_ready();
        }
    }
}

struct Every {
    interval: Duration,
    last: Instant,
}

impl Every {
    fn new(interval: Duration) -> Self {
        Self { interval, last: Instant::now() }
    }

    fn is_due(&mut self) -> bool {
        let is_due = self.last.elapsed() >= self.interval;
        if is_due {
            self.last = Instant::now();
        }
        is_due
    }
}
