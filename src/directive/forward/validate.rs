//! Warnings for a `forward` that is valid, but cannot do what it seems to.

use std::net::SocketAddr;

use super::{Forward, UNSET_CLUSTER_DNS};
use crate::corefile::{Located, Problem, Problems, Zones, reaches};
use crate::directive::BlockSettings;
use crate::upstream::{Settings, Target};

/// The reason that no query can reach this `forward`, if there is one.
pub(super) fn unreachable(
    forward: &Settings,
    earlier: &[Located<Forward>],
    block: &BlockSettings,
) -> Option<String> {
    let reach = forward.from.intersection(&block.zones);
    if reach.is_empty() {
        return Some("its zone is outside the block's zones".into());
    }
    let takes_all = |zones: &Zones, except: &Zones| {
        reach.iter().all(|zone| zones.contains(zone.view()))
            && reach.intersection(except).is_empty()
    };
    if let Some(owner) = block.owned_zones.iter().find(|it| takes_all(&it.zones, &it.fallthrough)) {
        let at = &owner.at;
        return Some(format!(
            "the source at {at} owns all its names; give that one zones or `fallthrough`"
        ));
    }
    let earlier =
        earlier.iter().find(|it| !it.0.has_next() && takes_all(&it.0.from, &it.0.except))?;
    Some(format!("the `forward` at {} takes all its names first", earlier.at))
}

pub(super) fn warn_of_targets(
    Located { value: Forward(forward), at }: &Located<Forward>,
    block: &BlockSettings,
    problems: &mut Problems,
) {
    let is_own = |address: SocketAddr| block.all_addresses().any(|own| reaches(address, own.value));
    for target in &forward.targets {
        problems.add(match target {
            Target::ResolvConf(path) if !path.exists() => {
                at.warning(format!("{target} does not exist yet, so it names no upstream"))
            }
            Target::Address(address) if is_own(address.socket) => {
                let text = format!("{target} is this block's own address, so queries would loop");
                Problem { loops_at: Some(address.socket), ..at.warning(text) }
            }
            // Only a warning, since the variable is set in the pod and `check` runs elsewhere.
            Target::UnsetClusterDns => at.warning(UNSET_CLUSTER_DNS),
            _ => continue,
        });
    }
    for it in forward.resolvers.iter().filter(|resolver| is_own(**resolver)) {
        let text = format!("the `resolver` {it} is this block's own address, so it is not asked");
        problems.add(at.warning(text));
    }
}
