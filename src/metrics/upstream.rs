//! The metrics of one upstream. Its series are removed with it, since a resolv.conf can keep naming new ones.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::{Histogram, IntCounter};

use super::GLOBAL;
use crate::wire::Rcode;

/// How many directives use each address.
static USERS: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

/// One upstream's handles, resolved once.
pub struct UpstreamMetrics {
    to: String,
    durations: [OnceLock<Histogram>; Rcode::BUCKETS],
    pub health_failures: IntCounter,
    pub loops: IntCounter,
    pub timeouts: IntCounter,
}

pub struct PoolMetrics {
    pub hits: IntCounter,
    pub misses: IntCounter,
}

impl UpstreamMetrics {
    pub fn new(to: String) -> Self {
        *USERS.lock().entry(to.clone()).or_default() += 1;
        Self {
            durations: Default::default(),
            health_failures: GLOBAL.health_failures.with_label_values(&["forward", &to]),
            loops: GLOBAL.loops.with_label_values(&[&to]),
            timeouts: GLOBAL.upstream_timeouts.with_label_values(&[&to]),
            to,
        }
    }

    pub fn pool(&self, proto: &str) -> PoolMetrics {
        let labels = ["forward", &self.to, proto];
        PoolMetrics {
            hits: GLOBAL.connection_hits.with_label_values(&labels),
            misses: GLOBAL.connection_misses.with_label_values(&labels),
        }
    }

    pub fn replied(&self, rcode: Rcode, took: Duration) {
        let bucket = rcode.bucket();
        let resolve = || {
            GLOBAL.upstream_durations.with_label_values(&[
                "forward",
                &self.to,
                Rcode::bucket_name(bucket),
            ])
        };
        self.durations[bucket].get_or_init(resolve).observe(took.as_secs_f64());
    }
}

impl Drop for UpstreamMetrics {
    fn drop(&mut self) {
        let to = self.to.as_str();
        let mut users = USERS.lock();
        if let Some(count @ 2..) = users.get_mut(to) {
            *count -= 1;
            return;
        }
        users.remove(to);
        // Removing fails only for a series that never came to be.
        let _ = GLOBAL.loops.remove_label_values(&[to]);
        let _ = GLOBAL.upstream_timeouts.remove_label_values(&[to]);
        let _ = GLOBAL.health_failures.remove_label_values(&["forward", to]);
        for rcode in (0..Rcode::BUCKETS).map(Rcode::bucket_name) {
            let _ = GLOBAL.upstream_durations.remove_label_values(&["forward", to, rcode]);
        }
        for proto in ["udp", "tcp", "tcp-tls"] {
            let _ = GLOBAL.connection_hits.remove_label_values(&["forward", to, proto]);
            let _ = GLOBAL.connection_misses.remove_label_values(&["forward", to, proto]);
        }
    }
}
