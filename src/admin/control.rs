//! The control socket. A connection carries one JSON request, and then one JSON reply, or one a line for a watch.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::explain::{explain, explain_for_pod};
use super::http::{PAUSE_AFTER_ERROR, Sessions};
use super::inventory::{self, ServedCounts};
use super::report::{Flushed, PodAddresses, Reloaded, Request, Watch};
use super::watchers::{MAX_WATCHERS, Watchers};
use crate::app::Instance;
use crate::pods::PodCache;
use crate::wire::{Name, RecordType};

const MAX_REQUEST_SIZE: u64 = 4096;
const TIME_LIMIT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// A request for a reload, in the form of the channel that gets its result.
pub type ReloadRequest = oneshot::Sender<Result<Reloaded, String>>;

/// What the socket's sessions share.
struct Control {
    instance: Arc<Instance>,
    reloads: mpsc::Sender<ReloadRequest>,
    served_counts: Mutex<ServedCounts>,
    watchers: Watchers,
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The default socket path. It depends on the user alone, so that a service and a login shell agree on it.
pub fn default_path() -> PathBuf {
    format!("/tmp/sidecar-dns-{}/control.sock", user()).into()
}

/// Removes the socket file when dropped, unless another server has taken the path since.
struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Socket {
    fn bind(path: &Path) -> io::Result<Self> {
        if let Some(folder) = path.parent().filter(|_| path == default_path()) {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let meta = fs::symlink_metadata(folder)?;
            if !meta.is_dir() || meta.uid() != user() || meta.mode() & 0o022 != 0 {
                return Err(io::Error::other("its folder is not this user's alone"));
            }
        }
        if fs::symlink_metadata(path).is_ok_and(|meta| meta.file_type().is_socket()) {
            match std::os::unix::net::UnixStream::connect(path) {
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    fs::remove_file(path)?
                }
                _ => return Err(io::Error::other("another server has it")),
            }
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(Self { listener, path: path.to_owned(), inode: fs::metadata(path)?.ino() })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|meta| meta.ino() == self.inode) {
            // A failure is harmless, since the next server removes a stale socket.
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Serves the control socket. If it cannot bind at once, the future keeps trying, since in an upgrade the old server
/// soon releases the path.
pub fn serve(
    path: PathBuf,
    instance: Arc<Instance>,
    reloads: mpsc::Sender<ReloadRequest>,
) -> impl Future<Output = ()> {
    let (served_counts, watchers) = Default::default();
    let control = Arc::new(Control { instance, reloads, served_counts, watchers });
    let mut bound = Socket::bind(&path);
    async move {
        // Warn only once the future runs, since a server that cannot start has a better error to give.
        if let Err(error) = &bound {
            warn!(
                "cannot open the control socket {}: {error}. DNS is served without it; see --control",
                path.display()
            );
        }
        let socket = loop {
            if let Ok(socket) = bound {
                break socket;
            }
            sleep(RETRY_INTERVAL).await;
            bound = Socket::bind(&path)
                .inspect(|_| info!("the control socket {} is open now", path.display()));
        };
        let mut sessions = Sessions::default();
        loop {
            match socket.listener.accept().await {
                // Check the peer's user too, since the file's mode is set only after binding.
                Ok((stream, _))
                    if stream.peer_cred().is_ok_and(|peer| [0, user()].contains(&peer.uid())) =>
                {
                    let session = timeout(TIME_LIMIT, control.clone().session(stream));
                    sessions.add(async move { drop(session.await) });
                }
                Ok(_) => {}
                Err(_) => sleep(PAUSE_AFTER_ERROR).await,
            }
        }
    }
}

impl Control {
    async fn session(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        let mut line = Vec::new();
        BufReader::new(&mut stream).take(MAX_REQUEST_SIZE).read_until(b'\n', &mut line).await?;
        let reply = match serde_json::from_slice(&line) {
            Ok(Request::Watch(watch)) => {
                let kernel_cache = self.instance.running_kernel_cache().cloned();
                return self.watchers.start(stream.into_std()?, watch, kernel_cache);
            }
            Ok(Request::Reload) => serde_json::to_vec_pretty(&self.reload().await),
            // Making a reply may read a million records, which must not hold up the probes on this thread.
            Ok(request) => spawn_blocking(move || self.answer(request)).await?,
            Err(error) => serde_json::to_vec(&Err::<(), _>(format!(
                "not a request of at most {MAX_REQUEST_SIZE} bytes: {error}"
            ))),
        };
        stream.write_all(&reply?).await
    }

    async fn reload(&self) -> Result<Reloaded, String> {
        let (request, result) = oneshot::channel();
        // If this fails the request is dropped, and so the wait fails too.
        let _ = self.reloads.send(request).await;
        result.await.unwrap_or_else(|_| Err("the server is shutting down".into()))
    }

    fn answer(&self, request: Request) -> serde_json::Result<Vec<u8>> {
        let instance = &self.instance;
        let (pipeline, kernel_cache) =
            (instance.pipeline.load_full(), instance.running_kernel_cache());
        match request {
            Request::Status => encode(Ok(inventory::status(instance, &self.served_counts))),
            Request::Records { zone } => {
                serde_json::to_vec(&Ok::<_, ()>(inventory::served_records(&pipeline, zone.view())))
            }
            Request::Explain { name, record_type, client, live } => {
                let (record_type, live) =
                    (RecordType(record_type), live.then_some(&instance.environment.runtime));
                encode(explain(&pipeline, kernel_cache, &name, record_type, client, live))
            }
            Request::ExplainPod(query) => {
                encode(self.for_pods().and_then(|_| explain_for_pod(instance, &query)))
            }
            Request::CheckPod(pod) => encode(
                self.for_pods().and_then(|it| it.map_or(Ok(()), |it| it.check_visible(&pod))),
            ),
            Request::Flush { zone, pod } => encode(self.flush(zone, pod.as_ref())),
            Request::Reload | Request::Watch(_) => unreachable!("the session serves these"),
        }
    }

    /// The transparent cache, if it runs. Fails if it could not start and there is no DNS socket either, since the
    /// server then sees no pod's queries.
    fn for_pods(&self) -> Result<Option<&Arc<PodCache>>, String> {
        match self.instance.kernel_cache.get() {
            Some(Err(cause)) if self.instance.sockets.lock().is_empty() => Err(format!(
                "this server sees no pod's queries, since the kernel cache is off: {cause}"
            )),
            _ => Ok(self.instance.running_kernel_cache()),
        }
    }

    fn flush(&self, zone: Name, pod: Option<&PodAddresses>) -> Result<Flushed, String> {
        let kernel_cache = self.instance.running_kernel_cache();
        if pod.is_some() {
            let kernel_cache = kernel_cache.ok_or(
                "no pod has entries of its own, since the kernel cache is off; without --pod, flush empties the cache that all pods share",
            )?;
            return Ok(Flushed { flushed: kernel_cache.flush(zone, pod)? });
        }
        // Flush the shared caches first, so that no pod's entry is made again from them.
        let pipeline = self.instance.pipeline.load_full();
        let shared: usize = pipeline.caches().map(|cache| cache.flush(zone.view())).sum();
        let in_pods = kernel_cache.map_or(Ok(0), |it| it.flush(zone, None))?;
        Ok(Flushed { flushed: in_pods + shared })
    }
}

/// Indented as for `--json`, so that the binary has one serializer for each type.
fn encode(reply: Result<impl Serialize, String>) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec_pretty(&reply)
}

/// Sends a request to a server and reads the reply. The inner `Err` is the server's refusal.
pub fn ask<T: DeserializeOwned>(path: &Path, request: &Request) -> io::Result<Result<T, String>> {
    let mut stream = send(path, request)?;
    stream.set_read_timeout(Some(TIME_LIMIT))?;
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply)?;
    Ok(serde_json::from_slice(&reply)?)
}

/// Starts a watch on a server, and yields the replies as they come.
pub fn watch<T: DeserializeOwned>(
    path: &Path,
    watch: Watch,
) -> io::Result<impl Iterator<Item = Result<T, String>> + use<T>> {
    let mut lines = io::BufReader::new(send(path, &Request::Watch(watch))?).lines();
    Ok(std::iter::from_fn(move || {
        let reply: Option<Result<Option<T>, String>> =
            lines.next().and_then(|line| serde_json::from_slice(line.ok()?.as_bytes()).ok());
        let lost = || {
            Err(format!("the server has stopped, or has {MAX_WATCHERS} newer watchers than this"))
        };
        reply.unwrap_or_else(lost).transpose()
    }))
}

fn send(path: &Path, request: &Request) -> io::Result<std::os::unix::net::UnixStream> {
    let mut stream = std::os::unix::net::UnixStream::connect(path)?;
    // Another user could have made the folder in /tmp before the server did.
    if path == default_path()
        && rustix::net::sockopt::socket_peercred(&stream)?.uid.as_raw() != user()
    {
        return Err(io::Error::other("the socket belongs to another user"));
    }
    stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
    Ok(stream)
}
