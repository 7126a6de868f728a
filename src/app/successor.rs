//! Joining a server that is already running.

use std::io::ErrorKind;
use std::time::Duration;

use tokio::time::sleep;
use tracing::info;

use crate::admin::Instance;
use crate::server::sockets;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Returns once the sources have started, or no other server has our addresses. The kernel gives
/// us a share of the queries as soon as we bind, and we would fail some that the other can answer.
pub(super) async fn wait_for_records(instance: &Instance) {
    let mut reported = Vec::new();
    loop {
        let causes = instance.unready(false);
        if causes.is_empty() || !has_predecessor(instance) {
            return;
        }
        if causes != reported {
            info!("leaving the queries to the running server for now: {}", causes.join("; "));
            reported = causes;
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn has_predecessor(instance: &Instance) -> bool {
    instance.service.load().routers.iter().any(|router| {
        sockets::ensure_free(router.address, true)
            .is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
    })
}
