//! A bound for the node on something that pods hold, which no pod can use up for the others.

use foldhash::HashMap;

use crate::pods::kernel::layout::{MAX_PODS, PodSerial};

/// Every pod can hold this many, whatever the others do.
const GUARANTEED: usize = 4;

pub struct Quota {
    for_pod: usize,
    /// What is left of the room beyond the guarantees.
    spare: usize,
    held: HashMap<PodSerial, usize>,
}

impl Quota {
    pub fn new(for_pod: usize, for_node: usize) -> Self {
        Self { for_pod, spare: for_node - GUARANTEED * MAX_PODS, held: HashMap::default() }
    }

    /// Gives whether there was room. Past its guarantee, a pod may hold only as much as is still spare.
    pub fn take(&mut self, pod: PodSerial) -> bool {
        let held = self.held.entry(pod).or_default();
        if *held >= GUARANTEED {
            if *held >= self.for_pod.min(self.spare) {
                return false;
            }
            self.spare -= 1;
        }
        *held += 1;
        true
    }

    /// Gives how many the pod still holds.
    pub fn give_back(&mut self, pod: PodSerial) -> usize {
        let held = self.held.get_mut(&pod).expect("it was taken before");
        *held -= 1;
        self.spare += usize::from(*held >= GUARANTEED);
        let held = *held;
        if held == 0 {
            self.held.remove(&pod);
        }
        held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_has_a_bound_and_the_last_pod_still_has_room() {
        let mut quota = Quota::new(256, 16384);
        let pods = || (0..MAX_PODS as u32).map(PodSerial);
        let held = Vec::from_iter(pods().map(|pod| (0..300).filter(|_| quota.take(pod)).count()));
        assert_eq!((held[0], held[MAX_PODS - 1]), (256, GUARANTEED));
        assert!(held.iter().sum::<usize>() <= 16384);
        pods().zip(held).for_each(|(pod, held)| (0..held).for_each(|_| _ = quota.give_back(pod)));
        assert_eq!((0..300).filter(|_| quota.take(PodSerial(7))).count(), 256);
    }
}
