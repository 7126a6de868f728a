//! The targets, and whether a run met them.

use std::fmt;

use Bound::{AtMost, Under};
use Kind::{Coredns, Echo, Kernel, Relay, Sidecar, Unbound};

use super::{heading, number};
use crate::figures::{Figures, Metric, Percentile, Row, Summary, Work};
use crate::measure::SIZES;
use crate::servers::Kind;

#[derive(Clone, Copy)]
pub enum Bound {
    AtMost(f64),
    Under(f64),
}

impl fmt::Display for Bound {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            AtMost(bound) => write!(formatter, "≤ {bound}"),
            Under(bound) => write!(formatter, "< {bound}"),
        }
    }
}

pub struct Target {
    pub name: String,
    /// None unless every server that it depends on was measured.
    pub figure: Option<Figure>,
    pub bound: Bound,
}

#[derive(Clone, Copy)]
pub struct Figure {
    pub value: f64,
    /// Whether the rounds behind it differ too much to say anything.
    pub is_noisy: bool,
}

impl From<Summary> for Figure {
    fn from(summary: Summary) -> Self {
        Self { value: summary.value, is_noisy: summary.is_noisy() }
    }
}

impl Target {
    pub fn verdict(&self) -> &'static str {
        match (self.figure, self.bound) {
            (None, _) => "not measured",
            (Some(figure), _) if figure.is_noisy => "too noisy",
            (Some(figure), AtMost(bound)) if figure.value <= bound => "met",
            (Some(figure), Under(bound)) if figure.value < bound => "met",
            _ => "MISSED",
        }
    }
}

pub fn judge(figures: &Figures) -> Vec<Target> {
    let of = |work| Subject { figures, work, names: SIZES[0], server: Sidecar };
    let local = of(Work::Local);
    let mut targets = vec![
        local.against(&[Echo], Metric::Cpu, AtMost(1.15)),
        local.against(&Kind::PEERS, Metric::Cpu, Under(1.0)),
        local.against(&[Coredns], Metric::Cpu, AtMost(0.2)),
    ];
    for latency in [Metric::Serial, Metric::Paced] {
        for percentile in [Percentile::P50, Percentile::P99] {
            targets.push(local.against(&Kind::PEERS, latency(percentile), AtMost(1.0)));
        }
    }
    targets.extend([
        of(Work::Cache).against(&[Echo], Metric::Cpu, AtMost(1.25)),
        of(Work::Miss).against(&[Relay], Metric::Cpu, AtMost(1.3)),
        of(Work::Miss).against(&[Relay], Metric::PacedCpu, AtMost(1.3)),
        of(Work::Miss).against(&[Coredns], Metric::Cpu, AtMost(0.3)),
        of(Work::Miss).against(&[Unbound], Metric::Cpu, AtMost(0.4)),
        of(Work::TcpSerial).against(&[Coredns], Metric::Cpu, AtMost(0.5)),
        of(Work::TcpPipelined).against(&[Coredns], Metric::Cpu, AtMost(0.5)),
        of(Work::TcpConnect).against(&[Coredns], Metric::Cpu, AtMost(0.5)),
        of(Work::Memory).against(&[Coredns], Metric::Memory, AtMost(0.18)),
        of(Work::Memory).against(&[Kind::Knot], Metric::Memory, Under(1.0)),
        of(Work::Watch).alone(Metric::Memory, AtMost(14.0)),
        of(Work::Idle).alone(Metric::Idle, Under(0.1)),
        of(Work::Watch).alone(Metric::Idle, Under(0.1)),
        of(Work::Flood).alone(Metric::PeakMemory, Under(32.0)),
        of(Work::Flood).alone(Metric::Lost, AtMost(0.0)),
        of(Work::Abuse).alone(Metric::PeakMemory, Under(48.0)),
        of(Work::Start).alone(Metric::Start, Under(50.0)),
        of(Work::Change).alone(Metric::Change, Under(50.0)),
        of(Work::Watch).alone(Metric::Change, Under(50.0)),
        of(Work::Churn).alone(Metric::Change, Under(2000.0)),
    ]);
    for quiet in [Work::Neighbour, Work::NeighbourFlood].map(of) {
        let [flooded, calm] =
            [Metric::Paced, Metric::Calm].map(|it| quiet.ours(it(Percentile::P99)));
        let name = quiet.name("Paced p99 ÷ undisturbed p99");
        targets.push(Target { name, figure: ratio(flooded, calm), bound: AtMost(2.0) });
        targets.push(quiet.alone(Metric::Lost, AtMost(0.0)));
    }
    targets.extend(from_a_pod(figures));
    let [small, medium, large] =
        SIZES.map(|names| Subject { figures, work: Work::Scale, names, server: Sidecar });
    for size in [medium, large] {
        targets.extend([
            size.against(&[Coredns], Metric::Start, Under(1.0)),
            size.against(&[Coredns], Metric::Memory, Under(1.0)),
            Target {
                name: format!("{} ÷ that with 1,000 names", size.name(&Metric::Cpu.name())),
                figure: ratio(size.ours(Metric::Cpu), small.ours(Metric::Cpu)),
                bound: AtMost(1.3),
            },
            size.alone(Metric::LostInReload, AtMost(0.0)),
        ]);
    }
    for metric in [Metric::Start, Metric::Memory] {
        let each = |size: Subject| {
            let (more, base) = (size.ours(metric)?, small.ours(metric)?);
            Some(Figure {
                value: (more.value - base.value) / f64::from(size.names - small.names),
                ..more
            })
        };
        targets.push(Target {
            name: format!("{} for each added name ÷ that at 100,000", large.name(&metric.name())),
            figure: ratio(each(large), each(medium)),
            // Linear growth is 1 and quadratic 10. Hash tables grow in steps, and outgrow caches.
            bound: AtMost(1.5),
        });
    }
    let [zone, hosts] = [Work::Zone, Work::ZoneAsHosts].map(|work| Subject { work, ..medium });
    targets.push(zone.against(&[Coredns], Metric::PeakMemory, AtMost(0.5)));
    targets.push(Target {
        name: zone.name("CPU per query ÷ that for a hosts file"),
        figure: ratio(zone.ours(Metric::Cpu), hosts.ours(Metric::Cpu)),
        bound: AtMost(1.15),
    });
    targets
}

/// With the kernel cache and `search_shortcut`.
fn from_a_pod(figures: &Figures) -> Vec<Target> {
    let of = |work| Subject { figures, work, names: SIZES[0], server: Kernel };
    let pod = of(Work::Pod);
    let latencies = [Metric::Serial, Metric::Paced].into_iter().flat_map(|latency| {
        [(Percentile::P50, 0.4), (Percentile::P99, 0.5)].map(|(percentile, bound)| {
            pod.against(&Kind::PEERS, latency(percentile), AtMost(bound))
        })
    });
    let others = [
        pod.against(&Kind::PEERS, Metric::TotalCpu, AtMost(0.5)),
        pod.alone(Metric::Change, Under(50.0)),
        of(Work::OtherPackets).against(&[Sidecar], Metric::PacketTime, AtMost(1.03)),
        of(Work::NewNames).alone(Metric::Searched, AtMost(5.0)),
    ];
    latencies.chain(others).collect()
}

fn ratio(ours: Option<Figure>, theirs: Option<Figure>) -> Option<Figure> {
    let (ours, theirs) = (ours?, theirs.filter(|theirs| theirs.value > 0.0)?);
    Some(Figure { value: ours.value / theirs.value, is_noisy: ours.is_noisy || theirs.is_noisy })
}

#[derive(Clone, Copy)]
struct Subject<'a> {
    figures: &'a Figures,
    work: Work,
    names: u32,
    server: Kind,
}

impl Subject<'_> {
    fn value(self, server: Kind, metric: Metric) -> Option<Figure> {
        let row = Row { work: self.work, names: self.names, server };
        let summary = self.figures.summary(row, metric)?;
        Some(if metric.is_total() {
            Figure { value: summary.value, is_noisy: false }
        } else {
            summary.into()
        })
    }

    fn ours(self, metric: Metric) -> Option<Figure> {
        self.value(self.server, metric)
    }

    fn name(self, what: &str) -> String {
        match self.work {
            Work::Scale => format!("{} names: {what}", number(self.names.into())),
            work => format!("{}: {what}", work.title()),
        }
    }

    fn alone(self, metric: Metric, bound: Bound) -> Target {
        Target { name: self.name(&heading(metric)), figure: self.ours(metric), bound }
    }

    /// sidecar-dns's figure divided by the lowest among the rivals.
    fn against(self, rivals: &[Kind], metric: Metric, bound: Bound) -> Target {
        let values: Option<Vec<_>> =
            rivals.iter().map(|&rival| Some((self.value(rival, metric)?, rival))).collect();
        let best = values
            .and_then(|values| values.into_iter().min_by(|a, b| a.0.value.total_cmp(&b.0.value)));
        let rival = match rivals {
            [Sidecar] => "no kernel cache".into(),
            [only] => only.name().to_owned(),
            [one, other] => format!("the better of {} and {}", one.name(), other.name()),
            _ => format!("the best peer ({})", best.map_or("?", |(_, rival)| rival.name())),
        };
        Target {
            name: format!("{} ÷ {rival}", self.name(&metric.name())),
            figure: ratio(self.ours(metric), best.map(|(value, _)| value)),
            bound,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_takes_medians_and_needs_every_rival() {
        let mut figures = Figures::default();
        for (server, rounds) in
            [(Sidecar, [5.0, 90.0, 4.0, 5.0, 5.0]), (Echo, [4.0; 5]), (Coredns, [25.0; 5])]
        {
            let row = Row { work: Work::Local, names: SIZES[0], server };
            rounds.into_iter().for_each(|cpu| figures.add(row, Metric::Cpu, cpu));
        }
        let targets = judge(&figures);
        let results: Vec<_> =
            targets.iter().map(|one| (one.figure.map(|it| it.value), one.verdict())).collect();
        let expected = [(Some(1.25), "MISSED"), (None, "not measured"), (Some(0.2), "met")];
        assert_eq!(results[..3], expected);

        let row = Row { work: Work::Local, names: SIZES[0], server: Echo };
        [9.0; 3].into_iter().for_each(|cpu| figures.add(row, Metric::Cpu, cpu));
        assert_eq!(judge(&figures)[0].verdict(), "too noisy");
    }
}
