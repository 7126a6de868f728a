//! Whether the server's memory or descriptors grow.

use std::thread::sleep;
use std::time::Duration;

use super::World;
use super::journal::Journal;
use crate::usage;

const INTERVAL: Duration = Duration::from_millis(250);
const SAMPLES_A_PROGRESS_LINE: usize = 40;
/// What the allocator and the pools of upstream sockets swing by without any leak.
const MEMORY_ALLOWANCE_MIB: f64 = 1.5;
const DESCRIPTOR_ALLOWANCE: f64 = 12.0;
/// In a run of under five minutes, a whole quarter may pass with the pools empty, or full.
const SHORT_RUN_SAMPLES: usize = 1200;
const SHORT_RUN_DESCRIPTOR_ALLOWANCE: f64 = 80.0;

#[derive(Default)]
pub struct Samples {
    memory: Vec<f64>,
    descriptors: Vec<f64>,
}

/// Samples until `is_over`, and shows the progress.
pub fn watch(world: &World, is_over: impl Fn() -> bool) -> Samples {
    let (pid, mut samples) = (world.server.process.pid(), Samples::default());
    let sample = || (usage::anonymous_mib(pid), usage::descriptors(pid) as f64);
    while !is_over() {
        sleep(INTERVAL);
        let Some((memory, descriptors)) = world.journal.guard("the server has ended", sample)
        else {
            break;
        };
        samples.memory.push(memory);
        samples.descriptors.push(descriptors);
        if samples.memory.len() % SAMPLES_A_PROGRESS_LINE == 0 {
            let progress = format!("{memory:.1} MiB of heap and stacks, {descriptors} descriptors");
            eprintln!("{}", world.journal.stamp(&progress));
        }
    }
    samples
}

/// Notes any growth as a violation, and gives the figures.
pub fn judge(samples: &Samples, journal: &Journal) -> String {
    if journal.has_violations() {
        return "The run was cut short, so growth is not judged.\n".into();
    }
    let is_short = samples.descriptors.len() < SHORT_RUN_SAMPLES;
    let pools = if is_short { SHORT_RUN_DESCRIPTOR_ALLOWANCE } else { DESCRIPTOR_ALLOWANCE };
    let measures = [
        ("MiB of heap and stacks", &samples.memory, MEMORY_ALLOWANCE_MIB),
        ("descriptors", &samples.descriptors, pools),
    ];
    let lines = measures.map(|(what, series, allowance)| {
        let [early, late] = levels(series);
        let line = format!("{what}: {early:.1} in the second quarter, {late:.1} in the last");
        if late > early + allowance {
            journal.violation(&format!("growth by more than {allowance} {line}"));
        }
        line + "\n"
    });
    lines.concat()
}

/// The lower quartile of the second and the last quarter. The first is for warming up, and the
/// peaks belong to faults in progress.
fn levels(series: &[f64]) -> [f64; 2] {
    [1, 3].map(|quarter| {
        let mut part =
            series[series.len() * quarter / 4..series.len() * (quarter + 1) / 4].to_vec();
        part.sort_by(f64::total_cmp);
        part[part.len() / 4]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leak_is_growth_but_warming_up_and_peaks_are_not() {
        let grows = |memory: fn(u32) -> u32| {
            let memory = (0..100).map(memory).map(f64::from).collect();
            let journal = Journal::start();
            judge(&Samples { memory, descriptors: vec![20.0; 100] }, &journal);
            journal.has_violations()
        };
        assert!(grows(|time| 10 + time / 20));
        assert!(!grows(|time| time.min(20)));
        assert!(!grows(|time| if time > 90 { 50 } else { 10 }));
    }
}
