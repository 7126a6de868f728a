//! What aya lacks: many copies of a program, TCX without links, shared memory, and packet sockets.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use aya_obj::generated::bpf_insn;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const PROGRAM_LOAD: libc::c_int = 5;
const PROGRAM_ATTACH: libc::c_int = 8;
const PROGRAM_DETACH: libc::c_int = 9;
const PROGRAM_BY_ID: libc::c_int = 13;

#[derive(Clone, Copy)]
pub enum Direction {
    Ingress = 46,
    Egress = 47,
}

/// Runs a command. The kernel takes the fields that `attributes` leaves out for zero.
///
/// # Safety
/// Any address in `attributes` must be of what the command expects there.
unsafe fn run(command: libc::c_int, attributes: &[u8]) -> io::Result<libc::c_long> {
    // SAFETY: the pointer and length describe `attributes`, which these commands only read.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), attributes.len()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// # Safety
/// As [`run`], and the command must make a descriptor.
unsafe fn make(command: libc::c_int, attributes: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    unsafe { Ok(OwnedFd::from_raw_fd(run(command, attributes)? as _)) }
}

/// `name` has at most 15 bytes.
pub fn load_classifier(instructions: &[bpf_insn], name: &str) -> io::Result<OwnedFd> {
    #[derive(IntoBytes, Immutable)]
    #[repr(C)]
    struct Load {
        program_type: u32,
        count: u32,
        instructions: u64,
        license: u64,
        unused: [u64; 3],
        name: [u8; 16],
    }
    const CLASSIFIER: u32 = 3;
    let mut load = Load {
        program_type: CLASSIFIER,
        count: instructions.len() as u32,
        instructions: instructions.as_ptr().expose_provenance() as u64,
        license: c"Apache-2.0".as_ptr().expose_provenance() as u64,
        unused: [0; 3],
        name: [0; 16],
    };
    load.name[..name.len()].copy_from_slice(name.as_bytes());
    // SAFETY: the addresses are of `count` instructions and of a C string, which outlive the call.
    unsafe { make(PROGRAM_LOAD, load.as_bytes()) }
}

/// Puts `program` first on an interface of the current namespace. A kernel without TCX gives `InvalidInput`.
pub fn attach_tcx(program: BorrowedFd<'_>, interface: u32, at: Direction) -> io::Result<()> {
    const BEFORE_ALL: u32 = 1 << 3;
    let place = [interface, program.as_raw_fd().cast_unsigned(), at as u32, BEFORE_ALL];
    // SAFETY: it holds no address.
    unsafe { run(PROGRAM_ATTACH, place.as_bytes()).map(drop) }
}

pub fn detach_tcx(program: BorrowedFd<'_>, interface: u32, at: Direction) -> io::Result<()> {
    let place = [interface, program.as_raw_fd().cast_unsigned(), at as u32];
    // SAFETY: it holds no address.
    unsafe { run(PROGRAM_DETACH, place.as_bytes()).map(drop) }
}

pub fn is_loaded(program_id: u32) -> bool {
    // SAFETY: it holds no address.
    let found = unsafe { make(PROGRAM_BY_ID, program_id.as_bytes()) };
    !found.is_err_and(|cause| cause.kind() == io::ErrorKind::NotFound)
}

/// Maps an array's one value for the life of the process. Since the program writes to it, `T` must consist
/// of atomics.
pub fn map_shared<T: FromBytes + Sync>(array: BorrowedFd<'_>) -> io::Result<&'static T> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the place, and refuses a size beyond the array's. The mapping is aligned to a
    // page and never undone, and any bytes make a `T`.
    unsafe {
        Ok(&*mmap(ptr::null_mut(), size_of::<T>(), access, MapFlags::SHARED, array, 0)?.cast())
    }
}

/// Makes a socket receive nothing for good, whatever it is later bound to.
pub fn make_send_only(socket: &socket2::Socket) -> io::Result<()> {
    const RETURN: u16 = (libc::BPF_RET | libc::BPF_K) as u16;
    socket.attach_filter(&[socket2::SockFilter::new(RETURN, 0, 0, 0)])?;
    let (option, on): (_, libc::c_int) = (libc::SO_LOCK_FILTER, 1);
    // SAFETY: the pointer comes with the size of what it points to, which outlives the call.
    let result = unsafe {
        let value = (&raw const on).cast();
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, value, size_of_val(&on) as _)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Sends an Ethernet frame by a packet socket, without blocking.
pub fn send_frame(socket: BorrowedFd<'_>, interface: u32, frame: &[u8]) -> io::Result<()> {
    let ether_type = frame.get(12..).and_then(<[u8]>::first_chunk).copied().unwrap_or_default();
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as _,
        sll_protocol: u16::from_ne_bytes(ether_type),
        sll_ifindex: interface.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: each pointer comes with the size of what it points to, which outlives the call.
    let sent = unsafe {
        libc::sendto(
            socket.as_raw_fd(),
            frame.as_ptr().cast(),
            frame.len(),
            libc::MSG_DONTWAIT,
            (&raw const address).cast(),
            size_of_val(&address) as _,
        )
    };
    if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
