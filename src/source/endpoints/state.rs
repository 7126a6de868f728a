//! The state file: the last known slices, for a start while the API server is down.
//!
//! It holds records as the slices that they came from, so the settings of the next start decide
//! which names they get and which namespaces are still trusted.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::{info, warn};

use super::scope::WatchScope;
use super::slice::Slice;
use crate::cluster::Backoff;
use crate::tasks::unblock;
use crate::wire::Name;

const VERSION: u64 = 1;
const SIZE_LIMIT: u64 = 64 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub(super) cluster: Option<Name>,
    pub(super) apiserver: Vec<Slice>,
    pub(super) stand_ins: Vec<Slice>,
    pub(super) watches: Vec<Listing>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Listing {
    pub scope: WatchScope,
    pub slices: Vec<Slice>,
}

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("it has format version {0}, and this sidecar-dns reads version {VERSION}")]
    Version(u64),
    #[error("it belongs to the cluster {0}")]
    OtherCluster(Name),
}

pub fn decode(bytes: &[u8]) -> Result<State, StateError> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }
    match serde_json::from_slice::<Header>(bytes)?.version {
        VERSION => Ok(serde_json::from_slice(bytes)?),
        other => Err(StateError::Version(other)),
    }
}

pub fn encode(state: &State) -> Vec<u8> {
    #[derive(Serialize)]
    struct Versioned<'a> {
        version: u64,
        #[serde(flatten)]
        state: &'a State,
    }
    let mut bytes = serde_json::to_vec_pretty(&Versioned { version: VERSION, state })
        .expect("every key is a string");
    bytes.push(b'\n');
    bytes
}

/// The state and when it was written, or `None` before the first run.
pub(super) fn load(
    path: &Path,
    cluster: Option<&Name>,
) -> Result<Option<(State, SystemTime)>, StateError> {
    let Some(bytes) = read(path)? else { return Ok(None) };
    let state = decode(&bytes)?;
    match (cluster, &state.cluster) {
        (Some(ours), Some(stored)) if ours != stored => {
            Err(StateError::OtherCluster(stored.clone()))
        }
        _ => Ok(Some((state, fs::metadata(path)?.modified()?))),
    }
}

fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
        // Opening a pipe would wait for ever, and renaming over /dev/null would destroy it.
        Ok(metadata) if !metadata.is_file() => Err(io::Error::other("it is not a regular file")),
        Ok(metadata) if metadata.len() > SIZE_LIMIT => Err(io::ErrorKind::FileTooLarge.into()),
        Ok(_) => fs::read(path).map(Some),
    }
}

/// Writes each new state, and keeps trying while the disk refuses.
pub(super) async fn keep_saved(path: PathBuf, mut states: watch::Receiver<Option<Arc<State>>>) {
    let mut failing: Option<Backoff> = None;
    while failing.is_some() || states.changed().await.is_ok() {
        let Some(state) = states.borrow_and_update().clone() else { continue };
        let target = path.clone();
        match unblock(move || save(&target, &encode(&state))).await {
            Ok(()) if failing.take().is_some() => info!("wrote the state file {}", path.display()),
            Ok(()) => {}
            Err(error) => {
                if failing.is_none() {
                    warn!("cannot write the state file {}: {error}", path.display());
                }
                tokio::time::sleep(failing.get_or_insert_default().next_pause()).await;
            }
        }
    }
}

fn save(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if read(path)?.as_deref() == Some(bytes) {
        return Ok(());
    }
    let path = std::path::absolute(path)?;
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    fs::create_dir_all(folder)?;
    let folder = File::open(folder)?;
    // During an upgrade two processes write. The lock lets them share one temporary name, so that crashes leave no
    // trail of files. A file system without locks must do without.
    if let Err(TryLockError::WouldBlock) = folder.try_lock() {
        folder.lock()?;
    }
    let staged = path.with_added_extension("new");
    let _ = fs::remove_file(&staged);
    let mut file = File::create_new(&staged)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(&staged, &path)?;
    folder.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    const FIXTURE: &[u8] = include_bytes!("state-v1.json");

    #[test]
    fn version_1_opens_whole() {
        let json = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
        assert_eq!(json(&encode(&decode(FIXTURE).unwrap())), json(FIXTURE));
    }

    #[test]
    fn a_file_cut_anywhere_is_damaged() {
        for length in 0..FIXTURE.trim_ascii_end().len() {
            assert!(matches!(decode(&FIXTURE[..length]), Err(StateError::Damaged(_))), "{length}");
        }
    }

    #[test]
    fn a_newer_version_is_named_whatever_its_shape() {
        assert!(matches!(decode(br#"{"cluster": [], "version": 2}"#), Err(StateError::Version(2))));
    }

    #[test]
    fn only_a_regular_file_of_our_cluster_is_loaded() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/state");
        assert!(load(&path, None).unwrap().is_none());
        save(&path, FIXTURE).unwrap();
        assert!(load(&path, Some(&"demo.k8s.local".parse().unwrap())).unwrap().is_some());
        let other = load(&path, Some(&"other.k8s.local".parse().unwrap()));
        assert!(matches!(other, Err(StateError::OtherCluster(_))));
        assert!(matches!(load(folder.path(), None), Err(StateError::Unreadable(_))));
    }

    #[test]
    fn equal_content_is_not_written_again() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state");
        let inode_after = |bytes| save(&path, bytes).and_then(|()| path.metadata()).unwrap().ino();
        let first = inode_after(b"one");
        assert_eq!(inode_after(b"one"), first);
        assert_ne!(inode_after(b"two"), first);
    }

    #[test]
    fn two_writers_never_leave_a_mixture() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state");
        let write = |first: u8| {
            for byte in first..first + 20 {
                save(&path, &[byte; 50_000]).unwrap();
                let found = fs::read(&path).unwrap();
                assert!(found == [found[0]; 50_000]);
            }
        };
        std::thread::scope(|threads| {
            threads.spawn(|| write(0));
            write(100);
        });
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
