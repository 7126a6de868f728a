//! The server's side of the attaching process: starting it, hearing from it and ending it.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, shutdown, socketpair};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tracing::warn;

use super::channel::{self, Message};
use super::selection::PodSelection;
use crate::pods::kernel::maps::{self, Maps};

/// How long to wait for the attaching process to exit. The kernel takes some milliseconds to remove each pod's filters.
const STOP_LIMIT: Duration = Duration::from_secs(5);

/// The cache program, loaded into the kernel but not yet serving any pod.
pub struct LoadedProgram {
    pub(in crate::pods) attacher: Attacher,
    pub(in crate::pods) maps: Maps,
}

pub struct Attacher {
    process: Child,
    channel: OwnedFd,
}

impl LoadedProgram {
    /// Starts the attaching process. It inherits the server's capabilities, so call this before dropping any.
    pub fn new(selection: &PodSelection) -> Result<Self, String> {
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
    fn start(selection: &PodSelection) -> io::Result<Self> {
        let (channel, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sidecar-dns").args(selection.arguments()).stdin(theirs).stdout(Stdio::null());
        Ok(Self { process: command.spawn()?, channel })
    }

    pub fn messages(&self) -> io::Result<Messages> {
        rustix::io::ioctl_fionbio(&self.channel, true)?;
        crate::sys::watch_for_input(self.channel.try_clone()?).map(Messages)
    }

    /// Stops the process and waits for it to detach from the pods, since the container's exit would kill it midway.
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

pub struct Messages(AsyncFd<OwnedFd>);

impl Messages {
    /// The next message, with the packet socket if it is [`Message::Attached`]. `None` once the process has ended.
    pub async fn next(&self) -> Option<(Message, Option<OwnedFd>)> {
        let received = self.0.async_io(Interest::READABLE, |socket| channel::receive(socket));
        received.await.ok().map(|(message, mut sockets)| (message, sockets.pop()))
    }
}
