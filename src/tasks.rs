//! What tokio lacks: cheap timeouts, and blocking work whose panic reaches its caller.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Shorter than any timeout on a query's path.
const TICK: Duration = Duration::from_millis(250);

/// Keeps a short timer running. Call it on the runtime that serves queries, before setting a timeout.
///
/// tokio wakes its driver with a system call for each timer that is due before the one that it last slept
/// for. Where timeouts are nearly always cancelled, it sleeps for none, and so each query pays. A short
/// timer that runs out by itself keeps all the longer ones from being first. An idle server has none.
pub fn keep_ticking() {
    static IS_TICKING: AtomicBool = AtomicBool::new(false);
    if !IS_TICKING.load(Relaxed) && !IS_TICKING.swap(true, Relaxed) {
        tokio::spawn(async {
            tokio::time::sleep(TICK).await;
            IS_TICKING.store(false, Relaxed);
        });
    }
}

/// Runs work that may block away from the runtime's own threads.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller.
        Err(Err(_)) => std::future::pending().await,
    }
}
