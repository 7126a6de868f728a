//! Tells the transparent cache when the data behind its replies has changed.

use std::sync::OnceLock;

static LISTENER: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

/// A process has one listener. Later ones are ignored.
pub fn subscribe(listener: impl Fn() + Send + Sync + 'static) {
    let _ = LISTENER.set(Box::new(listener));
}

/// Call it once queries see the new data. No older reply is replayed after it returns.
pub fn announce() {
    if let Some(listener) = LISTENER.get() {
        listener();
    }
}
