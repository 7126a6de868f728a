//! Reading and watching the files that the operator provides.

mod inotify;
mod versions;
mod watch;

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

pub use versions::{Files, ORPHANED};
pub use watch::{FileReader, FileWatch};

/// Reads a whole file, unless it has more than `limit` bytes.
pub fn read_limited(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    read_open(File::open(path)?, limit)
}

/// As [`read_limited`], but refuses a pipe, which would wait for a writer and can be read only once.
pub fn read_regular(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.file_type().is_fifo() {
        return Err(io::Error::other("it is a pipe, not a file"));
    }
    read_open(file, limit)
}

fn read_open(file: File, limit: usize) -> io::Result<Vec<u8>> {
    let too_large =
        || io::Error::other(format!("it is larger than the limit of {} MiB", limit >> 20));
    let size = usize::try_from(file.metadata()?.len())
        .ok()
        .filter(|size| *size <= limit)
        .ok_or_else(too_large)?;
    let mut bytes = Vec::with_capacity(size + 1);
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit { Err(too_large()) } else { Ok(bytes) }
}

/// As much of a file's text as a message should quote.
pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(100)]
}

/// UTF-8, or UTF-16 after a byte order mark. Stray bytes, such as Latin-1 in a comment, become U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}
