//! What was measured.

use std::collections::BTreeMap;

use crate::servers::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Work {
    Local,
    Dnsperf,
    Denial,
    Search,
    Cache,
    Miss,
    TcpSerial,
    TcpPipelined,
    TcpConnect,
    Stub,
    Pod,
    RepeatedNames,
    NewNames,
    OtherPackets,
    Memory,
    Idle,
    Flood,
    Neighbour,
    NeighbourFlood,
    Abuse,
    Start,
    Change,
    Watch,
    Churn,
    Scale,
    Zone,
    /// Measured in the rounds of `Zone`.
    #[value(skip)]
    ZoneAsHosts,
}

impl Work {
    pub fn title(self) -> &'static str {
        match self {
            Self::Local => "Local name",
            Self::Dnsperf => "Local name, by dnsperf",
            Self::Denial => "Local negative answer",
            Self::Search => "A pod's search list",
            Self::Cache => "Cache hit",
            Self::Miss => "Forwarded miss",
            Self::TcpSerial => "TCP, one at a time",
            Self::TcpPipelined => "TCP, pipelined",
            Self::TcpConnect => "TCP, a connection per query",
            Self::Stub => "Through a CoreDNS stub",
            Self::Pod => "From a pod",
            Self::RepeatedNames => "getaddrinfo, repeated names",
            Self::NewNames => "getaddrinfo, new names",
            Self::OtherPackets => "Other packets from a pod",
            Self::Memory => "1,000 local and 5,000 cached names",
            Self::Idle => "At rest",
            Self::Flood => "Local names during a flood",
            Self::Neighbour => "Misses beside 1,500 unanswered queries a second",
            Self::NeighbourFlood => "Misses beside 20,000 unanswered queries a second",
            Self::Abuse => "Every limit at once",
            Self::Start => "Start",
            Self::Change => "Hosts file change",
            Self::Watch => "With a watch running",
            Self::Churn => "300 events among 10,000 slices",
            Self::Scale => "Large hosts files",
            Self::Zone => "A zone of 100,000 records",
            Self::ZoneAsHosts => "The same names in a hosts file",
        }
    }

    /// Queries a second where the rate is fixed: one that the slowest server can still meet.
    pub fn offered_rate(self) -> u32 {
        match self {
            Self::Miss | Self::Flood | Self::Neighbour | Self::NeighbourFlood => 2_500,
            Self::Stub | Self::Scale => 5_000,
            Self::Pod => 1_000,
            _ => 10_000,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Percentile {
    P50,
    P99,
    P999,
}

impl Percentile {
    pub fn share(self) -> f64 {
        [0.5, 0.99, 0.999][self as usize]
    }

    fn name(self) -> &'static str {
        ["p50", "p99", "p99.9"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Metric {
    Cpu,
    Rate,
    /// Near 100 when the server, and not the load generator, set the rate.
    Busy,
    Latency(Percentile),
    Serial(Percentile),
    /// Paced, before the disturbance.
    Calm(Percentile),
    Paced(Percentile),
    PacedCpu,
    /// The client's and the server's.
    TotalCpu,
    /// The share of a search list's queries that reached the upstream.
    Searched,
    PacketTime,
    Lost,
    Start,
    Change,
    ApiWrite,
    SlowestProbe,
    LostInReload,
    Memory,
    PeakMemory,
    Idle,
}

impl Metric {
    pub fn name(self) -> String {
        match self {
            Self::Cpu => "CPU per query",
            Self::Rate => "Queries a second",
            Self::Busy => "Busy",
            Self::Latency(percentile) => percentile.name(),
            Self::Serial(percentile) => return format!("Serial {}", percentile.name()),
            Self::Calm(percentile) => return format!("Undisturbed {}", percentile.name()),
            Self::Paced(percentile) => return format!("Paced {}", percentile.name()),
            Self::PacedCpu => "Paced CPU per query",
            Self::TotalCpu => "CPU of server and client",
            Self::Searched => "Search-list queries sent upstream",
            Self::PacketTime => "Time per packet",
            Self::Lost => "Lost",
            Self::Start => "Time to first answer",
            Self::Change => "Time to new answer",
            Self::ApiWrite => "The API call alone",
            Self::SlowestProbe => "Slowest /health",
            Self::LostInReload => "Lost in a reload",
            Self::Memory => "Memory",
            Self::PeakMemory => "Peak memory",
            Self::Idle => "Idle CPU",
        }
        .to_owned()
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Cpu | Self::PacedCpu => "µs",
            Self::Latency(_) | Self::Serial(_) | Self::Calm(_) | Self::Paced(_) => "µs",
            Self::Rate | Self::Lost | Self::LostInReload => "",
            Self::Busy | Self::Idle | Self::Searched => "%",
            Self::TotalCpu | Self::PacketTime => "µs",
            Self::Start | Self::Change | Self::ApiWrite | Self::SlowestProbe => "ms",
            Self::Memory | Self::PeakMemory => "MiB",
        }
    }

    /// Losses add up over the rounds, because a median would hide them.
    pub fn is_total(self) -> bool {
        matches!(self, Self::Lost | Self::LostInReload)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub work: Work,
    pub names: u32,
    pub server: Kind,
}

#[derive(Default)]
pub struct Figures {
    /// The machine, the rounds and the versions.
    pub conditions: String,
    /// One sample a round, in the order taken.
    pub rows: BTreeMap<Row, BTreeMap<Metric, Vec<f64>>>,
    pub skipped: Vec<String>,
    pub failures: Vec<String>,
}

impl Figures {
    /// A round without replies has no figure a query, and is reported as a failure instead.
    pub fn add(&mut self, row: Row, metric: Metric, value: f64) {
        if value.is_finite() {
            self.rows.entry(row).or_default().entry(metric).or_default().push(value);
        }
    }

    pub fn skip(&mut self, reason: String) {
        eprintln!("    skipped: {reason}");
        self.skipped.push(reason);
    }

    pub fn fail(&mut self, reason: String) {
        eprintln!("    FAILED: {reason}");
        self.failures.push(reason);
    }

    pub fn samples(&self, row: Row, metric: Metric) -> Option<&[f64]> {
        Some(self.rows.get(&row)?.get(&metric)?)
    }

    pub fn summary(&self, row: Row, metric: Metric) -> Option<Summary> {
        let mut sorted = self.samples(row, metric)?.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        let value = if metric.is_total() { sorted.iter().sum() } else { median };
        Some(Summary {
            value,
            lower_quartile: sorted[last / 4],
            upper_quartile: sorted[last - last / 4],
        })
    }
}

#[derive(Clone, Copy)]
pub struct Summary {
    /// The median of the rounds, or their total.
    pub value: f64,
    pub lower_quartile: f64,
    pub upper_quartile: f64,
}

impl Summary {
    /// Half the range of the middle half of the rounds, in percent of the value.
    pub fn spread(self) -> f64 {
        let range = self.upper_quartile - self.lower_quartile;
        if range == 0.0 { 0.0 } else { 50.0 * range / self.value }
    }

    pub fn is_noisy(self) -> bool {
        self.spread() > 30.0
    }
}
