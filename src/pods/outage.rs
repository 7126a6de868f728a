//! While the cluster's DNS is wholly down, a pod that it answered until then keeps the answers that it had.
//!
//! Silence towards one pod may be a policy. So it is an outage only if no other pod, and not the node, gets a reply.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::timeout;
use tracing::{info, warn};

use super::layout::{GIVES_STALE, STEERS, monotonic_ns};
use super::pod::Pending;
use super::retry::between;
use super::state::State;
use super::{PodCache, observe};
use crate::cluster::cluster_domain;
use crate::node::probe::{self, ProbeReply};

/// Every query of a pod that is denied looks lost, so help ends after this much silence.
const MAX_SILENCE: Duration = Duration::from_secs(5);
/// A pod is denied if others were still answered this long after its silence began.
const DENIED_AFTER: Duration = Duration::from_millis(150);
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// From the first probes to the verdict.
const PROBING: Duration = Duration::from_millis(500);
/// A replica that is not ready may still be answering.
const DRAINING: Duration = Duration::from_secs(1);

/// How the cluster's DNS has treated one pod.
#[derive(Default)]
pub struct Contact {
    was_answered: bool,
    /// Its first query since its last reply.
    silent_since_ns: Option<u64>,
    gets_stale: bool,
}

impl Contact {
    pub fn is_silent(&self) -> bool {
        self.silent_since_ns.is_some()
    }

    pub fn is_recent(&self, now_ns: u64) -> bool {
        self.was_answered
            && self.silent_since_ns.is_none_or(|since| between(since, now_ns) < MAX_SILENCE)
    }
}

#[derive(Default)]
pub struct Outage {
    is_on: bool,
    /// To anyone.
    last_reply_ns: u64,
    /// The first query since then that should have had one.
    silent_since_ns: Option<u64>,
    last_probe_ns: u64,
    pub has_no_endpoint: bool,
}

impl Outage {
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn note_query(&mut self, pod: &mut Contact, sent_ns: u64) {
        pod.silent_since_ns.get_or_insert(sent_ns);
        if pod.is_recent(sent_ns) && sent_ns > self.last_reply_ns {
            self.silent_since_ns.get_or_insert(sent_ns);
        }
    }

    pub fn note_reply(&mut self, pod: Option<&mut Contact>, now_ns: u64) {
        (self.last_reply_ns, self.silent_since_ns) = (now_ns, None);
        if let Some(pod) = pod {
            (pod.was_answered, pod.silent_since_ns) = (true, None);
        }
    }
}

impl State {
    /// Also tells the program what each pod needs.
    pub fn look_for_outage(&mut self, cache: &Arc<PodCache>) {
        let (now_ns, patience, outage) =
            (monotonic_ns(), 2 * self.losses.pace.patience(), &self.outage);
        let silence = outage.silent_since_ns.map_or(Duration::ZERO, |since| between(since, now_ns));
        let is_drained =
            silence >= patience / 4 || between(outage.last_reply_ns, now_ns) >= DRAINING;
        let is_on = silence >= patience + PROBING || outage.has_no_endpoint && is_drained;
        if (silence >= patience || outage.has_no_endpoint)
            && between(outage.last_probe_ns, now_ns) >= PROBE_INTERVAL
        {
            self.outage.last_probe_ns = now_ns;
            self.probe_as_pods();
            self.probe_as_node(cache);
        }
        match (std::mem::replace(&mut self.outage.is_on, is_on), is_on) {
            (false, true) => self.begin_outage(),
            (true, false) => self.end_outage(),
            _ => {}
        }
        for (serial, pod) in &self.pods {
            let steers = self.replicas.are_mixed() && pod.contact.is_recent(now_ns);
            let help =
                (u32::from(pod.contact.gets_stale) * GIVES_STALE) | (u32::from(steers) * STEERS);
            let shared = &self.shared.pods[serial.slot()].help;
            // The program writes beside it with each packet.
            if shared.load(Relaxed) != help {
                shared.store(help, Relaxed);
            }
        }
        if is_on {
            self.answer_with_stale(now_ns);
        }
    }

    fn probe_as_node(&self, cache: &Arc<PodCache>) {
        let Some(&server) = self.views.intercepted.addresses().first() else { return };
        let (runtime, cache) = (&cache.environment.runtime, cache.clone());
        runtime.spawn(async move {
            if timeout(PROBING, probe::ask(server, cluster_domain().view()))
                .await
                .is_ok_and(|it| it != ProbeReply::None)
            {
                cache.state.lock().outage.note_reply(None, monotonic_ns());
            }
        });
    }

    fn begin_outage(&mut self) {
        warn!("the cluster's DNS answers no pod, so pods get their expired answers until it does");
        self.replicas.is_survey_wanted = true;
        for contact in self.pods.values_mut().map(|pod| &mut pod.contact) {
            let is_denied = |since| between(since, self.outage.last_reply_ns) > DENIED_AFTER;
            contact.gets_stale =
                contact.was_answered && !contact.silent_since_ns.is_some_and(is_denied);
        }
    }

    fn end_outage(&mut self) {
        info!("the cluster's DNS answers again");
        self.pods.values_mut().for_each(|pod| pod.contact.gets_stale = false);
    }

    /// For the queries that left before the outage was known.
    fn answer_with_stale(&mut self, now_ns: u64) {
        for pod in self.pods.values_mut().filter(|pod| pod.contact.gets_stale) {
            let has_entry = |it: &Pending| {
                !it.purpose.is_own() && self.entries.stale(it.origin.owner(), &it.query).is_some()
            };
            for (_, pending) in pod.pending.extract_if(|_, it| has_entry(it)).collect::<Vec<_>>() {
                if let Some(held) = self.entries.stale(pending.origin.owner(), &pending.query)
                    && let Some(reply) = self.entries.reply(held, &pending.query)
                {
                    pod.send_reply(&pending.origin, &reply);
                    observe::answered_stale(
                        &self.views,
                        held,
                        &pending.query,
                        &pending.origin.arrival(now_ns),
                        &reply,
                    );
                }
            }
        }
    }
}
