//! Loads the cache program, and a copy of the stub for each pod.

use std::collections::HashSet;
use std::error::Error;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use aya::maps::{Map, ProgramArray};
use aya::programs::SchedClassifier;
use aya::{Ebpf, EbpfLoader};
use aya_obj::Object;
use aya_obj::generated::bpf_insn;

use super::servers::{FILTER_MAP, ServerId};
use crate::pods::kernel::layout::{Filter, MARK_FAMILY, POD_PLACEHOLDER, PodSerial};
use crate::pods::kernel::{Time, maps};
use crate::sys::bpf;

#[cfg(feature = "kernel-cache")]
const OBJECT: Option<&[u8]> =
    Some(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/cache.o")));
#[cfg(not(feature = "kernel-cache"))]
const OBJECT: Option<&[u8]> = None;

pub struct Program {
    ebpf: Ebpf,
    pub id: ServerId,
    filter: &'static Filter,
    /// The stub's instructions, with the maps' descriptors filled in but not yet a pod's serial.
    stub: Vec<bpf_insn>,
}

impl Program {
    pub fn load() -> Result<Self, String> {
        let object = OBJECT.ok_or("this binary was built without the feature kernel-cache")?;
        Self::load_object(object).map_err(|error| needs(&*error))
    }

    fn load_object(object: &[u8]) -> Result<Self, Box<dyn Error>> {
        let mut ebpf = EbpfLoader::new().btf(None).load(object)?;
        let program = ebpf.program_mut("cache").expect("the program of cache.c");
        let program: &mut SchedClassifier = program.try_into()?;
        program.load()?;
        let (id, descriptor) = (ServerId(program.info()?.id()), program.fd()?.try_clone()?);
        let entrance = ebpf.map_mut("entrance").expect("a map of maps.h");
        ProgramArray::try_from(entrance)?.set(0, &descriptor, 0)?;
        let filter: &Filter = bpf::map_shared(map(&ebpf, FILTER_MAP))?;
        filter.server.store(id.0.into(), Relaxed);

        // aya loads a program only once and unmodified, but each pod needs a patched copy of the stub.
        let mut parsed = Object::parse(object)?;
        let maps = std::mem::take(&mut parsed.maps);
        let places = maps.iter().map(|(name, it)| (&**name, map(&ebpf, name).as_raw_fd(), it));
        parsed.relocate_maps(places, &HashSet::new())?;
        let stub = parsed.functions[&parsed.programs["stub"].function_key()].instructions.clone();
        Ok(Self { ebpf, id, filter, stub })
    }

    pub fn mark(&self) -> u32 {
        MARK_FAMILY << 24 | self.id.0 & 0xff_ffff
    }

    pub fn maps(&self) -> [BorrowedFd<'_>; maps::NAMES.len()] {
        maps::NAMES.map(|name| map(&self.ebpf, name))
    }

    /// Whether replies may still come that the pod's stub must drop.
    pub fn has_gates(&self, pod: PodSerial) -> bool {
        Time(self.filter.gated_until_ns[pod.slot()].load(Relaxed)) > Time::now()
    }

    /// Removes the cache program from the tail-call map, as the process's exit does, but at once.
    #[cfg(test)]
    pub fn unload(mut self) {
        let entrance = self.ebpf.map_mut("entrance").unwrap();
        ProgramArray::try_from(entrance).unwrap().clear_index(&0).unwrap();
    }

    pub fn stub(&self, pod: PodSerial) -> io::Result<OwnedFd> {
        let mut stub = self.stub.clone();
        for instruction in stub.iter_mut().filter(|it| it.imm == POD_PLACEHOLDER) {
            instruction.imm = pod.0.cast_signed();
        }
        bpf::load_classifier(&stub, &self.id.stub_name())
    }
}

pub fn needs(error: &dyn Error) -> String {
    let needs = "Linux 5.11, and root or the capabilities SYS_ADMIN, NET_ADMIN and NET_RAW";
    format!("it needs {needs} ({})", maps::cause(error))
}

fn map<'a>(ebpf: &'a Ebpf, name: &str) -> BorrowedFd<'a> {
    match ebpf.map(name) {
        Some(
            Map::Array(map)
            | Map::HashMap(map)
            | Map::LpmTrie(map)
            | Map::PerCpuArray(map)
            | Map::ProgramArray(map)
            | Map::RingBuf(map),
        ) => map.fd().as_fd(),
        _ => unreachable!("{name} is a map of the programs"),
    }
}
