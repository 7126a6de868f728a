//! What a process and its descendants use, by the kernel's account.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use crate::sys;

/// Positions in `/proc/PID/stat`, counted from the field after the command's name.
const PARENT: usize = 1;
const ENDED_CHILDREN_TICKS: [usize; 2] = [13, 14];

fn stat(pid: u32, field: usize) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    text.rsplit_once(") ")?.1.split(' ').nth(field)?.parse().ok()
}

/// The process, then its descendants.
pub fn family(root: u32) -> Vec<u32> {
    let parents: Vec<(u32, u64)> = fs::read_dir("/proc")
        .expect("list processes")
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter_map(|pid| Some((pid, stat(pid, PARENT)?)))
        .collect();
    let (mut family, mut next) = (vec![root], 0);
    while let Some(&member) = family.get(next) {
        let children = parents.iter().filter(|(_, parent)| *parent == u64::from(member));
        family.extend(children.map(|(child, _)| child));
        next += 1;
    }
    family
}

/// User and system time of all threads and child processes, ended ones included.
pub fn cpu(root: u32) -> Duration {
    let tick = Duration::from_secs(1) / rustix::param::clock_ticks_per_second() as u32;
    let of_one = |pid| {
        let ticks: u64 = ENDED_CHILDREN_TICKS.iter().filter_map(|&field| stat(pid, field)).sum();
        sys::cpu_time(pid).unwrap_or_default() + tick * ticks as u32
    };
    family(root).into_iter().map(of_one).sum()
}

pub fn resident_mib(pid: u32) -> f64 {
    status_mib(pid, "VmRSS:")
}

pub fn peak_resident_mib(pid: u32) -> f64 {
    status_mib(pid, "VmHWM:")
}

/// Without the mapped binary, whose pages come in as code first runs.
pub fn anonymous_mib(pid: u32) -> f64 {
    status_mib(pid, "RssAnon:")
}

/// The server's processes, and their BPF maps and programs. The processes share the binary's pages,
/// so each counts its part.
pub fn with_maps_mib(server: u32) -> f64 {
    let field = |text: &str, key: &str| -> Option<u64> {
        text.lines()
            .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
    };
    let (mut processes, mut objects) = (0, BTreeMap::new());
    for pid in family(server) {
        let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
        processes += field(&rollup, "Pss:").expect("a running process") * 1024;
        let descriptors = fs::read_dir(format!("/proc/{pid}/fdinfo")).expect("a running process");
        for info in descriptors.filter_map(|it| fs::read_to_string(it.ok()?.path()).ok()) {
            let id = |key| Some((key, field(&info, key)?));
            // Both processes hold each map.
            objects.extend(id("map_id:").or_else(|| id("prog_id:")).zip(field(&info, "memlock:")));
        }
    }
    (processes + objects.values().sum::<u64>()) as f64 / f64::from(1 << 20)
}

pub fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).expect("a running process").count()
}

fn status_mib(pid: u32, key: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"));
    value.and_then(|kib| kib.trim().parse::<f64>().ok()).expect("a running process") / 1024.0
}

#[cfg(test)]
mod tests {
    use testbed::process::{Process, command};

    use super::*;

    #[test]
    fn cpu_agrees_with_schedstat_and_includes_children() {
        let work = "i=0; while [ $i -lt 50000 ]; do i=$((i+1)); done";
        let script = format!("({work}; echo done; exec sleep 20) & wait");
        let shell = Process::spawn(command("sh").args(["-c", &script]));
        shell.wait_for_log("done");
        let family = family(shell.pid());
        let schedstat = |pid: &u32| {
            let text = fs::read_to_string(format!("/proc/{pid}/schedstat")).unwrap();
            Duration::from_nanos(text.split(' ').next().unwrap().parse().unwrap())
        };
        assert_eq!(family.len(), 2);
        testbed::wait::wait_until("both accounts to agree", || {
            cpu(shell.pid()) == family.iter().map(schedstat).sum::<Duration>()
        });
        testbed::process::run(command("sh").args(["-c", &format!("kill {}", family[1])]));
    }
}
