//! What aya lacks: programs made at run time, one program on many links, shared memory, and packet sockets.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use rustix::mm::{MapFlags, ProtFlags, mmap};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const PROGRAM_LOAD: libc::c_int = 5;
const PROGRAM_BY_ID: libc::c_int = 13;
const LINK_CREATE: libc::c_int = 28;

#[repr(C)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

impl Instruction {
    pub fn new(code: u8, destination: u8, source: u8, offset: i16, immediate: i32) -> Self {
        let is_little = cfg!(target_endian = "little");
        let registers =
            if is_little { source << 4 | destination } else { destination << 4 | source };
        Self { code, registers, offset, immediate }
    }
}

#[derive(Clone, Copy)]
pub enum Direction {
    Ingress = 46,
    Egress = 47,
}

/// Runs a command that makes a descriptor. The kernel takes the fields that `attributes` leaves out for zero.
///
/// # Safety
/// Any address in `attributes` must be of what the command expects there.
unsafe fn make(command: libc::c_int, attributes: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the pointer and length describe `attributes`, which these commands only read.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), attributes.len()) };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(result as _) })
}

pub fn load_classifier(instructions: &[Instruction]) -> io::Result<OwnedFd> {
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
    let load = Load {
        program_type: CLASSIFIER,
        count: instructions.len() as u32,
        instructions: instructions.as_ptr().expose_provenance() as u64,
        license: c"Apache-2.0".as_ptr().expose_provenance() as u64,
        unused: [0; 3],
        name: *b"sidecar_dns\0\0\0\0\0",
    };
    // SAFETY: the addresses are of `count` instructions and of a C string, which outlive the call.
    unsafe { make(PROGRAM_LOAD, load.as_bytes()) }
}

/// Puts `program` first on an interface of the current namespace. A kernel without TCX gives `InvalidInput`.
pub fn attach_tcx(program: BorrowedFd<'_>, interface: u32, at: Direction) -> io::Result<OwnedFd> {
    const BEFORE_ALL: u32 = 1 << 3;
    let link = [program.as_raw_fd().cast_unsigned(), interface, at as u32, BEFORE_ALL];
    // SAFETY: it holds no address.
    unsafe { make(LINK_CREATE, link.as_bytes()) }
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
