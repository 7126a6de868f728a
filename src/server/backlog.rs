//! The replies on one TCP connection that do not fit in the socket's send buffer yet.

use std::collections::VecDeque;
use std::io;

use tokio::net::TcpStream;

#[derive(Default)]
pub(super) struct Backlog {
    chunks: VecDeque<Box<[u8]>>,
    /// How much of the first chunk has been written.
    written: usize,
    size: usize,
    is_discarded: bool,
}

impl Backlog {
    /// The memory that it holds.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn push(&mut self, bytes: impl Into<Box<[u8]>>) {
        if !self.is_discarded {
            let chunk = bytes.into();
            self.size += chunk.len();
            self.chunks.push_back(chunk);
        }
    }

    /// Writes what it holds and then `more`, as far as the kernel takes them, and keeps the rest.
    pub fn write(&mut self, stream: &TcpStream, mut more: &[u8]) -> io::Result<()> {
        if self.is_discarded {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        while let Some(chunk) = self.chunks.front() {
            self.written += write_some(stream, &chunk[self.written..])?;
            if self.written < chunk.len() {
                break;
            }
            (self.size, self.written) = (self.size - chunk.len(), 0);
            self.chunks.pop_front();
        }
        if self.chunks.is_empty() && !more.is_empty() {
            more = &more[write_some(stream, more)?..];
        }
        if !more.is_empty() {
            self.push(more);
        }
        Ok(())
    }

    /// Frees what it holds, and takes nothing more.
    pub fn discard(&mut self) {
        *self = Self { is_discarded: true, ..Self::default() };
    }
}

fn write_some(stream: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    match stream.try_write(bytes) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        result => result,
    }
}
