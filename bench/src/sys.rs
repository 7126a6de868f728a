//! The system calls that rustix lacks. This is the crate's only `unsafe`.
#![allow(unsafe_code)]

use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{array, io, mem, ptr};

use rustix::process::{Signal, set_parent_process_death_signal};

pub const BATCH: usize = 32;
pub type Buffer = [u8; 512];

/// Datagrams that cross the kernel's boundary together. IPv4 only.
pub struct Batch {
    buffers: [Buffer; BATCH],
    lengths: [usize; BATCH],
    peers: [libc::sockaddr_in; BATCH],
    count: usize,
}

impl Batch {
    pub fn new() -> Box<Self> {
        // SAFETY: every field is made of integers, for which zero is a value.
        Box::new(unsafe { mem::zeroed() })
    }

    pub fn packets(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.count).map(|slot| &self.buffers[slot][..self.lengths[slot]])
    }

    /// Replaces the batch with `count` packets. `write` gives each one's length.
    pub fn fill(&mut self, count: usize, mut write: impl FnMut(&mut Buffer) -> usize) {
        self.count = count;
        self.rewrite(|buffer, _| write(buffer));
    }

    /// Edits each packet in place. `edit` takes the old length and gives the new one.
    pub fn rewrite(&mut self, mut edit: impl FnMut(&mut Buffer, usize) -> usize) {
        for (buffer, length) in self.buffers.iter_mut().zip(&mut self.lengths).take(self.count) {
            *length = edit(buffer, *length).min(size_of::<Buffer>());
        }
    }

    /// Edits each packet and its peer in place.
    pub fn readdress(&mut self, mut edit: impl FnMut(&mut Buffer, &mut libc::sockaddr_in)) {
        let slots = self.buffers.iter_mut().zip(&mut self.peers).take(self.count);
        slots.for_each(|(buffer, peer)| edit(buffer, peer));
    }

    pub fn drop_empty(&mut self) {
        for slot in (0..self.count).rev() {
            if self.lengths[slot] == 0 {
                self.count -= 1;
                self.buffers.swap(slot, self.count);
                self.lengths.swap(slot, self.count);
                self.peers.swap(slot, self.count);
            }
        }
    }

    /// Takes what is queued. A blocking socket waits for the first datagram only.
    pub fn receive(&mut self, socket: &UdpSocket) -> io::Result<usize> {
        self.count = 0;
        self.lengths.fill(size_of::<Buffer>());
        let mut vectors = self.vectors();
        let mut headers = headers(&mut vectors, Some(&mut self.peers));
        // SAFETY: the headers point into `vectors` and `self`, which outlive the call.
        self.count = checked(unsafe {
            let (socket, flags) = (socket.as_raw_fd(), libc::MSG_WAITFORONE as _);
            libc::recvmmsg(socket, headers.as_mut_ptr(), BATCH as _, flags, ptr::null_mut())
        })?;
        for (length, header) in self.lengths.iter_mut().zip(&headers[..self.count]) {
            *length = header.msg_len as usize;
        }
        Ok(self.count)
    }

    /// Sends each packet to where the one received in its place came from.
    pub fn reply(&mut self, socket: &UdpSocket) -> io::Result<()> {
        self.send_each(socket, true)
    }

    /// Sends on a connected socket. Packets of one size go down the stack as one and are split at
    /// the receiving socket, so that sending a query costs less than any server's reply to it.
    pub fn send(&mut self, socket: &UdpSocket) -> io::Result<()> {
        let size = self.lengths[0];
        if self.count < 2 || self.packets().any(|packet| packet.len() != size) {
            return self.send_each(socket, false);
        }
        #[repr(C)]
        struct Segment(libc::cmsghdr, u16);
        let mut vectors = self.vectors();
        // SAFETY: zero is a value of both C structures. The message points into `vectors`,
        // `segment` and `self`, which outlive the call.
        let sent = unsafe {
            let mut segment = Segment(mem::zeroed(), size as u16);
            segment.0.cmsg_level = libc::SOL_UDP;
            segment.0.cmsg_type = libc::UDP_SEGMENT;
            segment.0.cmsg_len = libc::CMSG_LEN(size_of::<u16>() as _) as _;
            let mut message: libc::msghdr = mem::zeroed();
            message.msg_iov = vectors.as_mut_ptr();
            message.msg_iovlen = self.count as _;
            message.msg_control = (&raw mut segment).cast();
            message.msg_controllen = size_of::<Segment>() as _;
            libc::sendmsg(socket.as_raw_fd(), &message, 0)
        };
        checked(sent as _).map(drop)
    }

    /// Sends separate packets: to their peers if `addressed`, and else on a connected socket.
    pub fn send_each(&mut self, socket: &UdpSocket, addressed: bool) -> io::Result<()> {
        let mut vectors = self.vectors();
        let mut headers = headers(&mut vectors, addressed.then_some(&mut self.peers));
        let mut rest = &mut headers[..self.count];
        while !rest.is_empty() {
            // SAFETY: the headers point into `vectors` and `self`, which outlive the call.
            let sent = checked(unsafe {
                libc::sendmmsg(socket.as_raw_fd(), rest.as_mut_ptr(), rest.len() as _, 0)
            })?;
            rest = &mut rest[sent..];
        }
        Ok(())
    }

    fn vectors(&mut self) -> [libc::iovec; BATCH] {
        array::from_fn(|slot| libc::iovec {
            iov_base: (&raw mut self.buffers[slot]).cast(),
            iov_len: self.lengths[slot],
        })
    }
}

fn headers(
    vectors: &mut [libc::iovec; BATCH],
    mut peers: Option<&mut [libc::sockaddr_in; BATCH]>,
) -> [libc::mmsghdr; BATCH] {
    array::from_fn(|slot| {
        // SAFETY: zero is a value of this C structure.
        let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
        header.msg_hdr.msg_iov = &raw mut vectors[slot];
        header.msg_hdr.msg_iovlen = 1;
        if let Some(peers) = &mut peers {
            header.msg_hdr.msg_name = (&raw mut peers[slot]).cast();
            header.msg_hdr.msg_namelen = size_of::<libc::sockaddr_in>() as _;
        }
        header
    })
}

fn checked(result: libc::c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// The run times in `/proc/PID/task/*/schedstat`, summed by the kernel. Unlike those files, the
/// sum keeps the time of threads that have ended.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    // SAFETY: zero is a value of `timespec`, and both calls write only to these two locals.
    unsafe {
        let (mut clock, mut time): (libc::clockid_t, libc::timespec) = (0, mem::zeroed());
        let read = libc::clock_getcpuclockid(pid as _, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0;
        read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }
}

/// Neither `unshare` nor a namespace's first process heeds Ctrl-C, so our end must bring theirs.
pub fn end_with_this_process(command: &mut Command) -> &mut Command {
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) }
}
