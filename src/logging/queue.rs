//! tracing-appender's lossy queue in front of an output that may block.

use std::io::{self, BufWriter, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

use crate::metrics::GLOBAL;

const MAX_QUEUED_LINES: usize = 4096;
/// The queue's own limit is in lines, and a line's length is the user's choice.
const MAX_QUEUED_BYTES: usize = 512 << 10;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct LogQueue {
    open: fn() -> Box<dyn Write + Send>,
    /// Made, with its thread, for the first line.
    queue: OnceLock<NonBlocking>,
    guard: Mutex<Option<WorkerGuard>>,
    queued_bytes: AtomicUsize,
}

impl LogQueue {
    pub const fn new(open: fn() -> Box<dyn Write + Send>) -> Self {
        let queued_bytes = AtomicUsize::new(0);
        Self { open, queue: OnceLock::new(), guard: Mutex::new(None), queued_bytes }
    }

    /// Drops the line, and counts it, if the reader is too far behind.
    pub fn send(&'static self, line: &str) {
        let queue = self.queue.get_or_init(|| {
            let builder = NonBlockingBuilder::default().lossy(true).thread_name("log");
            let output = Output(BufWriter::new((self.open)()), &self.queued_bytes);
            let (queue, guard) = builder.buffered_lines_limit(MAX_QUEUED_LINES).finish(output);
            *self.guard.lock() = Some(guard);
            queue
        });
        let line = [line, "\n"].concat().into_bytes();
        let add = |bytes| Some(bytes + charge(&line)).filter(|&sum| sum <= MAX_QUEUED_BYTES);
        let has_room = self.queued_bytes.try_update(Relaxed, Relaxed, add).is_ok();
        if !has_room || queue.clone().write_all(&line).is_err() {
            GLOBAL.dropped_log_lines.inc();
        }
    }

    /// Writes what is queued, and nothing after it.
    pub fn close(&self) {
        let Some(guard) = self.guard.lock().take() else { return };
        // The guard reports a full queue on standard output, which may be the output that is blocked.
        let (done, waiting) = mpsc::channel::<()>();
        thread::spawn(move || drop((guard, done)));
        let _ = waiting.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// The bytes that a line counts for. Short lines are rounded up, so that the byte limit is reached before the line
/// limit.
fn charge(line: &[u8]) -> usize {
    line.len().max(MAX_QUEUED_BYTES / MAX_QUEUED_LINES)
}

/// Gets one line a call from the queue's thread.
struct Output(BufWriter<Box<dyn Write + Send>>, &'static AtomicUsize);

impl Write for Output {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.1.fetch_sub(charge(line), Relaxed);
        self.0.write_all(line).unwrap_or_else(|_| GLOBAL.dropped_log_lines.inc());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
