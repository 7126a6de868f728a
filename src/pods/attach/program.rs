//! Loads `bpf/cache.c`, and the stub by which each pod calls it.

use std::error::Error;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use aya::maps::{Map, ProgramArray};
use aya::programs::SchedClassifier;
use aya::{Ebpf, EbpfLoader};

use crate::pods::layout::{MARK_FAMILY, PodSerial};
use crate::pods::maps;
use crate::sys::bpf::{self, Instruction};

#[cfg(feature = "kernel-cache")]
const OBJECT: Option<&[u8]> =
    Some(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/cache.o")));
#[cfg(not(feature = "kernel-cache"))]
const OBJECT: Option<&[u8]> = None;

pub struct Program {
    ebpf: Ebpf,
    /// The kernel's number for it, which tells servers apart.
    pub id: u32,
}

impl Program {
    pub fn load() -> Result<Self, String> {
        let object = OBJECT.ok_or("this binary was built without the feature kernel-cache")?;
        let load = || -> Result<Self, Box<dyn Error>> {
            let mut ebpf = EbpfLoader::new().btf(None).load(object)?;
            let program = ebpf.program_mut("cache").expect("the program of cache.c");
            let program: &mut SchedClassifier = program.try_into()?;
            program.load()?;
            let (id, descriptor) = (program.info()?.id(), program.fd()?.try_clone()?);
            let entrance = ebpf.map_mut("entrance").expect("a map of maps.h");
            ProgramArray::try_from(entrance)?.set(0, &descriptor, 0)?;
            Ok(Self { ebpf, id })
        };
        load().map_err(|error| {
            let needs = "Linux 5.11, and root or the capabilities SYS_ADMIN, NET_ADMIN and NET_RAW";
            format!("it needs {needs} ({})", maps::cause(&*error))
        })
    }

    pub fn mark(&self) -> u32 {
        MARK_FAMILY | self.id & 0xff_ffff
    }

    pub fn maps(&self) -> [BorrowedFd<'_>; maps::NAMES.len()] {
        maps::NAMES.map(|name| self.map(name))
    }

    fn map(&self, name: &str) -> BorrowedFd<'_> {
        match self.ebpf.map(name) {
            Some(
                Map::Array(map)
                | Map::HashMap(map)
                | Map::LpmTrie(map)
                | Map::ProgramArray(map)
                | Map::RingBuf(map),
            ) => map.fd().as_fd(),
            _ => unreachable!("{name} is a map of maps.h"),
        }
    }

    /// Notes the pod's serial in the packet, and jumps to the program. If that is gone, the packet passes.
    pub fn stub(&self, pod: PodSerial) -> io::Result<OwnedFd> {
        const MOVE: u8 = 0xb7;
        const STORE_WORD: u8 = 0x63;
        const LOAD_WIDE: u8 = 0x18;
        const CALL: u8 = 0x85;
        const EXIT: u8 = 0x95;
        const SCRATCH_OFFSET: i16 = 48;
        const IS_MAP: u8 = 1;
        const TAIL_CALL: i32 = 12;
        const PASS: i32 = -1;
        bpf::load_classifier(&[
            Instruction::new(MOVE, 2, 0, 0, pod.0.cast_signed()),
            Instruction::new(STORE_WORD, 1, 2, SCRATCH_OFFSET, 0),
            Instruction::new(LOAD_WIDE, 2, IS_MAP, 0, self.map("entrance").as_raw_fd()),
            Instruction::new(0, 0, 0, 0, 0),
            Instruction::new(MOVE, 3, 0, 0, 0),
            Instruction::new(CALL, 0, 0, 0, TAIL_CALL),
            Instruction::new(MOVE, 0, 0, 0, PASS),
            Instruction::new(EXIT, 0, 0, 0, 0),
        ])
    }
}
