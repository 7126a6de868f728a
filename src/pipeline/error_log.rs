//! The `errors` directive.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::runtime::Handle;
use tracing::{Level, debug, error, info, warn};

use crate::config::{Consolidate, Errors};
use crate::wire::{NameRef, RecordType};

pub(super) struct ErrorLog {
    /// Absent without the directive.
    groups: Option<Vec<Arc<Group>>>,
    runtime: Handle,
}

struct Group {
    rule: Consolidate,
    count: AtomicU64,
}

impl ErrorLog {
    pub fn new(settings: Option<&Errors>, runtime: &Handle) -> Self {
        let group =
            |rule: &Consolidate| Arc::new(Group { rule: rule.clone(), count: AtomicU64::new(0) });
        Self {
            groups: settings.map(|errors| errors.consolidate.iter().map(group).collect()),
            runtime: runtime.clone(),
        }
    }

    /// The lines have CoreDNS's form, for the filters that people have written for it. The 2 is SERVFAIL.
    pub fn report(&self, name: NameRef<'_>, record_type: RecordType, cause: &dyn Display) {
        let Some(groups) = &self.groups else {
            return debug!("{} {record_type} failed: {cause}", name.fqdn());
        };
        let cause = cause.to_string();
        let Some(group) = groups.iter().find(|group| group.rule.pattern.is_match(&cause)) else {
            return error!("plugin/errors: 2 {} {record_type}: {cause}", name.fqdn());
        };
        if group.count.fetch_add(1, Ordering::Relaxed) == 0 {
            self.runtime.spawn(group.clone().summarize());
        }
    }
}

impl Group {
    async fn summarize(self: Arc<Self>) {
        let Consolidate { period, pattern, level } = &self.rule;
        tokio::time::sleep(*period).await;
        let count = self.count.swap(0, Ordering::Relaxed);
        let line =
            format!("plugin/errors: {count} errors like '{pattern}' occurred in last {period:?}");
        match *level {
            Level::ERROR => error!("{line}"),
            Level::WARN => warn!("{line}"),
            Level::INFO => info!("{line}"),
            _ => debug!("{line}"),
        }
    }
}
