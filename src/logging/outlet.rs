//! A bounded queue in front of an output that may block.

use std::io::Write;
use std::sync::Once;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::metrics::GLOBAL;

const MAX_QUEUED_BYTES: usize = 512 << 10;
const FLUSH_PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Outlet {
    open: fn() -> Box<dyn Write>,
    started: Once,
    queue: Mutex<Queue>,
    filled: Condvar,
    emptied: Condvar,
}

struct Queue {
    lines: String,
    writing: bool,
}

impl Outlet {
    pub const fn new(open: fn() -> Box<dyn Write>) -> Self {
        let queue = Mutex::new(Queue { lines: String::new(), writing: false });
        Self { open, started: Once::new(), queue, filled: Condvar::new(), emptied: Condvar::new() }
    }

    /// Drops the line, and counts it, if the reader is too far behind.
    pub fn send(&'static self, line: &str) {
        // Without a thread the queue fills and lines are counted as dropped, which is all that can be done.
        self.started.call_once(|| {
            drop(std::thread::Builder::new().name("log".into()).spawn(|| self.write_forever()))
        });
        let mut queue = self.queue.lock();
        if queue.lines.len() + line.len() >= MAX_QUEUED_BYTES {
            GLOBAL.dropped_log_lines.inc();
            return;
        }
        queue.lines.extend([line, "\n"]);
        drop(queue);
        self.filled.notify_one();
    }

    pub fn flush(&self) {
        self.emptied.wait_while_for(
            &mut self.queue.lock(),
            |queue| queue.writing || !queue.lines.is_empty(),
            FLUSH_PATIENCE,
        );
    }

    fn write_forever(&self) {
        let mut output = (self.open)();
        let mut lines = String::new();
        loop {
            let mut queue = self.queue.lock();
            queue.writing = false;
            self.emptied.notify_all();
            self.filled.wait_while(&mut queue, |queue| queue.lines.is_empty());
            queue.writing = true;
            lines.clear();
            std::mem::swap(&mut lines, &mut queue.lines);
            drop(queue);
            if output.write_all(lines.as_bytes()).and_then(|()| output.flush()).is_err() {
                GLOBAL.dropped_log_lines.inc_by(lines.lines().count() as u64);
            }
        }
    }
}
