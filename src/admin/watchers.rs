//! The server's side of `top` and `tail`. Each watcher has a thread, which its reader may block.

use std::collections::VecDeque;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use serde::Serialize;

use super::report::{TailLine, TopReport, Watch};
use crate::pods::{KernelWatch, PodCache};
use crate::traffic::{Filter, QUEUE_LENGTH, Seen, Subscription, Summary};

pub const MAX_WATCHERS: usize = 8;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The running watchers. At the cap the oldest is closed, since a broken `kubectl exec` leaves its process running, and
/// that must lock nobody out.
#[derive(Default)]
pub(super) struct Watchers(Mutex<VecDeque<Weak<UnixStream>>>);

impl Watchers {
    pub fn start(
        &self,
        stream: UnixStream,
        watch: Watch,
        kernel_cache: Option<Arc<PodCache>>,
    ) -> io::Result<()> {
        stream.set_nonblocking(false)?;
        let (stream, mut streams) = (Arc::new(stream), self.0.lock());
        streams.retain(|stream| stream.strong_count() > 0);
        if streams.len() == MAX_WATCHERS
            && let Some(oldest) = streams.pop_front().and_then(|stream| stream.upgrade())
        {
            // It fails only if the reader has gone already.
            let _ = oldest.shutdown(Shutdown::Both);
        }
        streams.push_back(Arc::downgrade(&stream));
        let work = move || serve(&stream, watch, kernel_cache.as_ref());
        std::thread::Builder::new().name("watch".into()).spawn(work).map(drop)
    }
}

/// An error means that the reader has gone.
fn serve(
    stream: &UnixStream,
    watch: Watch,
    kernel_cache: Option<&Arc<PodCache>>,
) -> io::Result<()> {
    let mut out = BufWriter::new(stream);
    match watch {
        Watch::Top { filter, span, repeats, rows } => {
            let reader = Reader::new(stream, filter, kernel_cache);
            loop {
                send(&mut out, Some(reader.summarize(span, rows)?))?;
                if !repeats {
                    break;
                }
                out.flush()?;
            }
        }
        Watch::Tail { filter, span } => {
            let reader = Reader::new(stream, filter, kernel_cache);
            reader.read_for(span.unwrap_or(Duration::MAX), |events| {
                for Seen { event, answer } in events {
                    send(&mut out, Some(TailLine::Query(event.report(answer).into())))?;
                }
                if let dropped @ 1.. = reader.subscription.take_dropped() {
                    send(&mut out, Some(TailLine::Gap { dropped }))?;
                }
                out.flush()
            })?;
        }
    }
    send(&mut out, None::<()>)?;
    out.flush()
}

/// Writes one line. `None` marks the end of the span, so that the client can tell it from a lost connection.
fn send(out: &mut impl Write, message: Option<impl Serialize>) -> io::Result<()> {
    out.write_all(&serde_json::to_vec(&Ok::<_, ()>(message))?)?;
    out.write_all(b"\n")
}

struct Reader<'a> {
    stream: &'a UnixStream,
    kernel: Option<KernelWatch>,
    subscription: Subscription,
}

impl<'a> Reader<'a> {
    fn new(stream: &'a UnixStream, filter: Filter, kernel_cache: Option<&Arc<PodCache>>) -> Self {
        let kernel = kernel_cache.map(PodCache::watch);
        Self { stream, kernel, subscription: Subscription::new(filter) }
    }

    fn summarize(&self, span: Duration, rows: usize) -> io::Result<impl Serialize> {
        let (start, mut summary) = (Instant::now(), Summary::default());
        self.read_for(span, |events| {
            events.for_each(|seen| summary.add(&seen.event));
            Ok(())
        })?;
        let unseen = self.kernel.as_ref().and_then(KernelWatch::unseen).map(Into::into);
        Ok(TopReport {
            unseen,
            ..summary.report(start.elapsed(), rows, self.subscription.take_dropped())
        })
    }

    fn read_for(
        &self,
        span: Duration,
        mut take: impl FnMut(&mut dyn Iterator<Item = Seen>) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = Instant::now();
        loop {
            let (is_last, mut count) = (start.elapsed() >= span, 0);
            if let Some(kernel) = &self.kernel {
                kernel.publish();
            }
            take(&mut self.subscription.queued().inspect(|_| count += 1))?;
            if is_last {
                return Ok(());
            }
            // With nothing to write, only a read shows that the other end has closed.
            if !matches!(recv(self.stream, &mut [0; 1], RecvFlags::DONTWAIT), Err(Errno::AGAIN)) {
                return Err(ErrorKind::BrokenPipe.into());
            }
            if count < QUEUE_LENGTH / 4 {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
    }
}
