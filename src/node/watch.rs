//! `setup-node --watch`.

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::error::cannot;
use super::{Error, Setup};

const INTERVAL: Duration = Duration::from_secs(1);

/// Sets the node up and keeps it so, until a signal. It leaves everything in place for the next pod.
pub async fn watch(mut setup: Setup) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(cannot("catch signals"))?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(cannot("catch signals"))?;
    setup.prepare().await?.iter().for_each(|warning| warn!("{warning}"));
    setup.install(&mut |step| info!("{step}")).await?;
    info!("watching for anything that is removed");
    let mut last_failure = None;
    loop {
        tokio::select! {
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
            () = sleep(INTERVAL) => {}
        }
        let result = setup.repair(&mut |step| warn!("{step}")).await;
        let failure = result.err().map(|failure| failure.to_string());
        if let Some(failure) = failure.as_ref().filter(|_| failure != last_failure) {
            error!("{failure}");
        }
        last_failure = failure;
    }
}
