//! Logs that never block DNS, are rate-limited, and escape text so that it cannot forge a log line.

mod queue;
mod throttle;

use std::fmt::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Instant, SystemTime};

use queue::LogQueue;
use throttle::Throttle;
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::corefile::{Problems, Severity};
use crate::metrics::GLOBAL;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

const UNTHROTTLED: &str = concat!(env!("CARGO_CRATE_NAME"), "::problems");

static FORMAT: OnceLock<Format> = OnceLock::new();
static DEBUG: AtomicBool = AtomicBool::new(false);
/// Two queues, so that a flood of query lines cannot push out a warning.
static EVENTS: LogQueue = LogQueue::new(|| Box::new(std::io::stderr()));
static QUERIES: LogQueue = LogQueue::new(|| Box::new(std::io::stdout()));

pub fn start(format: Format) {
    if FORMAT.set(format).is_ok() {
        let subscriber = tracing_subscriber::registry().with(Lines::default());
        tracing::subscriber::set_global_default(subscriber).expect("the only subscriber");
        std::panic::set_hook(Box::new(|panic| {
            GLOBAL.panics.inc();
            tracing::error!("this is a bug: {panic}");
        }));
    }
}

pub fn format() -> Format {
    FORMAT.get().copied().unwrap_or_default()
}

pub fn set_debug(on: bool) {
    DEBUG.store(on, Ordering::Relaxed);
}

/// `line` must be escaped already.
pub fn query_line(line: &str) {
    QUERIES.send(line);
}

/// Logs a file's problems. They are not throttled, since the list is bounded and comes once for each reading.
pub fn problems(problems: &Problems) {
    for problem in problems.iter() {
        match problem.severity {
            Severity::Error => tracing::error!(target: UNTHROTTLED, "{problem}"),
            Severity::Warning => tracing::warn!(target: UNTHROTTLED, "{problem}"),
        }
    }
    if problems.left_out() > 0 {
        tracing::warn!(target: UNTHROTTLED, "{} more problems were left out", problems.left_out());
    }
}

/// Waits briefly for the queues to drain. Call it last, since later lines are lost.
pub fn flush() {
    QUERIES.close();
    EVENTS.close();
}

/// Seconds since 1970, to the millisecond.
pub fn timestamp() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1000.0
}

/// Shows text with its control characters spelt out.
pub struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Beside the control characters: the line separators, and the marks that reverse text.
        let is_unsafe = |c: char| {
            c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        };
        self.0.chars().try_for_each(|c| {
            if is_unsafe(c) { write!(out, "{}", c.escape_default()) } else { out.write_char(c) }
        })
    }
}

#[derive(Default)]
struct Lines {
    throttle: Throttle,
}

impl<S: Subscriber> Layer<S> for Lines {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        // Libraries are left out: their events may hold credentials.
        let is_ours =
            metadata.is_event() && metadata.target().starts_with(env!("CARGO_CRATE_NAME"));
        if is_ours { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        *metadata.level() <= Level::INFO || DEBUG.load(Ordering::Relaxed)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let admitted = match event.metadata().target() {
            UNTHROTTLED => Some(0),
            _ => self.throttle.admit(event.metadata().callsite(), Instant::now()),
        };
        let Some(left_out) = admitted else { return };
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => message.insert_str(0, &format!("{value:?}")),
            name => message += &format!(" {name}={value:?}"),
        });
        if left_out > 0 {
            message += &format!(" ({left_out} lines like this were left out)");
        }
        let level = match *event.metadata().level() {
            Level::WARN => "WARNING",
            level => level.as_str(),
        };
        EVENTS.send(&match format() {
            Format::Text => format!("[{level}] {}", Escaped(&message)),
            Format::Json => {
                serde_json::json!({ "time": timestamp(), "level": level.to_lowercase(), "message": message }).to_string()
            }
        });
    }
}
