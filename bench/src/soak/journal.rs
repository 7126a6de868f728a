//! What happened during a soak, and the account of it.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

/// Lines of each kind in the account of a failure.
const SHOWN: usize = 20;

pub struct Journal {
    start: Instant,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    counts: BTreeMap<&'static str, u64>,
    faults: Vec<String>,
    violations: Vec<String>,
}

impl Journal {
    pub fn start() -> Self {
        Self { start: Instant::now(), entries: Mutex::default() }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().expect("no panic while noting")
    }

    pub fn stamp(&self, text: &str) -> String {
        format!("{:8.3} s  {text}", self.start.elapsed().as_secs_f64())
    }

    pub fn count(&self, what: &'static str) {
        *self.entries().counts.entry(what).or_default() += 1;
    }

    pub fn fault(&self, name: &'static str) {
        self.count(name);
        self.entries().faults.push(self.stamp(name));
    }

    pub fn violation(&self, text: &str) {
        self.entries().violations.push(self.stamp(text));
    }

    pub fn has_violations(&self) -> bool {
        !self.entries().violations.is_empty()
    }

    /// Turns a failed assertion or wait into a violation.
    pub fn guard<T>(&self, name: &str, step: impl FnOnce() -> T) -> Option<T> {
        crate::catch(step).map_err(|text| self.violation(&format!("{name}: {text}"))).ok()
    }

    pub fn account(&self, seed: u64, growth: &str, log: &str) -> Result<String, String> {
        let Entries { counts, faults, violations } = &*self.entries();
        let counts: String =
            counts.iter().map(|(what, count)| format!("{count:9}  {what}\n")).collect();
        let seconds = self.start.elapsed().as_secs();
        let summary = format!("--seed {seed}, {seconds} s\n{counts}{growth}");
        if violations.is_empty() {
            return Ok(format!("{summary}No wrong answer, no lost local query, no growth."));
        }
        let log: Vec<_> = log.lines().collect();
        Err(format!(
            "the soak failed with {summary}\nThe server's last words:\n{}\n\nThe last faults:\n{}\n\n\
            The first of {} violations:\n{}",
            log[log.len().saturating_sub(SHOWN)..].join("\n"),
            faults[faults.len().saturating_sub(SHOWN)..].join("\n"),
            violations.len(),
            violations[..violations.len().min(SHOWN)].join("\n"),
        ))
    }
}
