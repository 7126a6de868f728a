//! Starts the attaching process, and follows what it says.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, shutdown, socketpair};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tracing::{info, warn};

use super::PodCache;
use super::attach::Selection;
use super::channel::{self, Message};
use super::maps::{self, Maps};

/// Each pod's filters take the kernel some milliseconds to remove.
const STOP_LIMIT: Duration = Duration::from_secs(5);

/// The program is in the kernel, and does nothing yet.
pub struct Loaded {
    pub(super) attacher: Attacher,
    pub(super) maps: Maps,
}

pub(super) struct Attacher {
    process: Child,
    channel: OwnedFd,
}

impl Loaded {
    /// The new process gets its capabilities from ours, so this comes before we give any up.
    pub fn new(selection: &Selection) -> Result<Self, String> {
        let cannot_start =
            |cause| format!("cannot start the process that attaches to pods: {cause}");
        let mut attacher = Attacher::start(selection).map_err(cannot_start)?;
        let maps = match channel::receive(&attacher.channel) {
            Ok((Message::Loaded { mark }, maps)) => {
                Maps::open(maps).inspect(|maps| maps.shared.mark.store(mark, Relaxed)).map_err(
                    |error| format!("cannot use the program's maps: {}", maps::cause(&*error)),
                )
            }
            Ok((Message::Failed { cause }, _)) => Err(cause),
            Ok(_) => unreachable!("nothing else comes first"),
            Err(cause) => Err(cannot_start(cause)),
        };
        if maps.is_err() {
            let _ = shutdown(&attacher.channel, Shutdown::Both).map(|()| attacher.process.wait());
        }
        Ok(Self { maps: maps?, attacher })
    }

    /// Whether the maps can be used with the capabilities that are effective now.
    pub fn is_usable(&self) -> bool {
        self.maps.are_usable()
    }
}

impl Attacher {
    fn start(selection: &Selection) -> io::Result<Self> {
        let (channel, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sidecar-dns").args(selection.arguments()).stdin(theirs).stdout(Stdio::null());
        Ok(Self { process: command.spawn()?, channel })
    }

    pub fn messages(&self) -> io::Result<AsyncFd<OwnedFd>> {
        rustix::io::ioctl_fionbio(&self.channel, true)?;
        crate::sys::watch_for_input(self.channel.try_clone()?)
    }

    /// Waits until it has left the pods, since the end of our container would kill it.
    pub async fn stop(mut self) {
        let _ = shutdown(&self.channel, Shutdown::Write);
        let ended = tokio::task::spawn_blocking(move || self.process.wait());
        if tokio::time::timeout(STOP_LIMIT, ended).await.is_err() {
            warn!(
                "the process that attaches to pods has not ended; what it leaves in pods is inert"
            );
        }
    }
}

/// Returns when the process has ended.
pub(super) async fn follow(cache: &Arc<PodCache>, messages: AsyncFd<OwnedFd>) {
    let receive = || messages.async_io(Interest::READABLE, |socket| channel::receive(socket));
    while let Ok((message, mut attached)) = receive().await {
        let mut state = cache.state.lock();
        match message {
            Message::Attached { pod, interfaces } => {
                attached
                    .pop()
                    .into_iter()
                    .for_each(|socket| state.add_pod(pod, interfaces.clone(), socket));
            }
            Message::Detached { pod } => {
                let pod = state.remove_pod(pod);
                // Closing a packet socket takes milliseconds.
                tokio::task::spawn_blocking(move || drop(pod));
            }
            Message::Scanned(scan) => {
                let before = state.scan.replace(scan.clone()).and_then(|it| it.trouble);
                match &scan.trouble {
                    Some(cause) if before != scan.trouble => warn!("the kernel cache {cause}"),
                    None if before.is_some() => info!("the kernel cache has reached all pods"),
                    _ => {}
                }
            }
            Message::Loaded { .. } | Message::Failed { .. } | Message::Identified { .. } => {}
        }
    }
}
