//! Which pod looks up which name, and when. The mixes are models, not traces of a real cluster.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::client::Library;
use crate::cluster::Cluster;
use crate::cluster::outside::Shape;

pub const JOB_INTERVAL: Duration = Duration::from_secs(2);
const NAMES_OF_A_JOB: usize = 4;
/// `SERVICE`, `SERVICE.NAMESPACE` and the full name.
const SERVICE_FORMS: usize = 3;
const HEADLESS: &str = "members";

pub struct Mix {
    /// Its namespaces' names start with this.
    label: &'static str,
    namespaces: usize,
    services_a_namespace: usize,
    /// If there are any, each namespace has a headless Service, and half its pods look that up.
    headless_addresses: u8,
    outside_names: usize,
    outside_names_a_pod: usize,
    /// Outside names take these in turn.
    shapes: &'static [Shape],
    domains: &'static [&'static str],
    /// Pods take these in turn.
    pub libraries: &'static [Library],
    /// In seconds. A steady pod's names each have a period, drawn log-uniformly from these.
    periods: Range<f64>,
}

pub const BASIC: Mix = Mix {
    label: "basic",
    namespaces: 3,
    services_a_namespace: 6,
    headless_addresses: 0,
    outside_names: 9,
    outside_names_a_pod: 3,
    shapes: &[Shape::Plain],
    domains: &["example.com", "example.net", "example.org"],
    libraries: &[Library::Glibc],
    periods: 0.5..30.0,
};

pub const VARIED: Mix = Mix {
    label: "varied",
    namespaces: 11,
    services_a_namespace: 8,
    headless_addresses: 40,
    outside_names: 40,
    outside_names_a_pod: 4,
    shapes: &[Shape::Plain, Shape::DualStack, Shape::Alias],
    domains: &["example.com", "eu.example.com", "example.net", "example.org", "corp.example"],
    libraries: &[Library::Glibc, Library::Musl, Library::Go, Library::GlibcWithEdns],
    periods: 1.0..60.0,
};

#[derive(Clone)]
pub struct Name {
    pub text: String,
    pub addresses: BTreeSet<IpAddr>,
}

impl Name {
    pub fn outside(shape: Shape, index: usize, domain: &str) -> Self {
        Self { text: shape.name(index, domain), addresses: BTreeSet::from_iter(shape.addresses()) }
    }
}

/// What one pod does.
pub struct Script {
    pub namespace: String,
    pub library: Library,
    /// In order, each with its time from the client's start.
    pub lookups: Vec<(Duration, Name)>,
}

pub struct Schedule {
    pub steady: Vec<Script>,
    /// One starts in each [`JOB_INTERVAL`].
    pub jobs: Vec<Script>,
}

/// A mix whose Services exist.
pub struct Deployed {
    mix: &'static Mix,
    /// For each namespace, the address of each Service.
    services: Vec<Vec<Ipv4Addr>>,
}

impl Mix {
    pub fn deploy(&'static self, cluster: &Cluster) -> Deployed {
        let services = (0..self.namespaces).map(|index| {
            let namespace = self.namespace(index);
            cluster.add_namespace(&namespace);
            if self.headless_addresses > 0 {
                cluster.add_headless_service(&namespace, HEADLESS, &self.members(index));
            }
            let add = |index| cluster.add_service(&namespace, &service(index));
            (0..self.services_a_namespace).map(add).collect()
        });
        Deployed { mix: self, services: services.collect() }
    }

    pub fn namespace(&self, index: usize) -> String {
        format!("{}-{index}", self.label)
    }

    fn members(&self, namespace: usize) -> Vec<Ipv4Addr> {
        let member = |host| Ipv4Addr::new(198, 19, 1 + namespace as u8, host);
        (1..=self.headless_addresses).map(member).collect()
    }
}

fn service(index: usize) -> String {
    format!("service{index}")
}

impl Deployed {
    pub fn schedule(&self, pods: usize, length: Duration, seed: u64) -> Schedule {
        let mut random = Rng::with_seed(seed);
        let (mut for_pods, mut for_jobs) = (random.fork(), random.fork());
        let periods = self.periods(pods, &mut for_pods);
        let steady = (0..pods).map(|pod| {
            self.steady(pod, periods.iter().map(|of_pods| of_pods[pod]), length, &mut for_pods)
        });
        let jobs = length.div_duration_f64(JOB_INTERVAL) as usize;
        let jobs = (0..jobs).map(|pod| self.job(pod, &mut for_jobs));
        Schedule { steady: steady.collect(), jobs: jobs.collect() }
    }

    /// For each place in a pod's list of names, each pod's period. The draw is stratified: a few
    /// short periods make most of the queries, so a free one would swing the totals by a fifth.
    fn periods(&self, pods: usize, random: &mut Rng) -> Vec<Vec<Duration>> {
        let Range { start: least, end: most } = self.mix.periods;
        let of_pods = |_| {
            let mut periods = Vec::from_iter((0..pods).map(|stratum| {
                let quantile = (stratum as f64 + random.f64()) / pods as f64;
                Duration::from_secs_f64(least * (most / least).powf(quantile))
            }));
            random.shuffle(&mut periods);
            periods
        };
        (0..SERVICE_FORMS + self.mix.outside_names_a_pod + 1).map(of_pods).collect()
    }

    fn steady(
        &self,
        pod: usize,
        periods: impl Iterator<Item = Duration>,
        length: Duration,
        random: &mut Rng,
    ) -> Script {
        let mut lookups = Vec::new();
        for (name, period) in self.names(pod, random).into_iter().zip(periods) {
            let first = period.mul_f64(random.f64());
            let times = (0..).map(|turn| first + period * turn).take_while(|it| *it < length);
            lookups.extend(times.map(|time| (time, name.clone())));
        }
        lookups.sort_by_key(|it| it.0);
        self.script(pod, lookups)
    }

    fn job(&self, pod: usize, random: &mut Rng) -> Script {
        let mut names = self.names(pod, random);
        random.shuffle(&mut names);
        let lookups = names.into_iter().take(NAMES_OF_A_JOB).map(|name| (Duration::ZERO, name));
        self.script(pod, lookups.collect())
    }

    fn script(&self, pod: usize, lookups: Vec<(Duration, Name)>) -> Script {
        let Mix { namespaces, libraries, .. } = self.mix;
        let namespace = self.mix.namespace(pod % namespaces);
        Script { namespace, library: libraries[pod % libraries.len()], lookups }
    }

    fn names(&self, pod: usize, random: &mut Rng) -> Vec<Name> {
        let (mix, home) = (self.mix, pod % self.mix.namespaces);
        let [second, third] = [(); 2].map(|()| random.usize(..mix.namespaces));
        let forms: [_; SERVICE_FORMS] = [
            (home, String::new()),
            (second, format!(".{}", mix.namespace(second))),
            (third, format!(".{}.svc.cluster.local", mix.namespace(third))),
        ];
        let mut names = Vec::from(forms.map(|(namespace, suffix)| {
            let index = random.usize(..mix.services_a_namespace);
            let addresses = [self.services[namespace][index].into()].into();
            Name { text: service(index) + &suffix, addresses }
        }));
        let outside = random.choose_multiple(0..mix.outside_names, mix.outside_names_a_pod);
        names.extend(outside.into_iter().map(|index| {
            let shape = mix.shapes[index % mix.shapes.len()];
            Name::outside(shape, index, mix.domains[index % mix.domains.len()])
        }));
        if mix.headless_addresses > 0 && random.bool() {
            let addresses = mix.members(home).into_iter().map(IpAddr::from).collect();
            names.push(Name { text: HEADLESS.into(), addresses });
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_fixes_the_schedule_and_names_repeat_at_the_stated_rate() {
        let deployed = Deployed { mix: &BASIC, services: vec![vec![Ipv4Addr::LOCALHOST; 6]; 3] };
        let lookups = |seed| {
            let Schedule { steady, jobs } = deployed.schedule(600, Duration::from_secs(60), seed);
            assert_eq!(jobs.iter().map(|it| it.lookups.len()).sum::<usize>(), 30 * 4);
            let all = steady.into_iter().flat_map(|it| it.lookups);
            Vec::from_iter(all.map(|(time, name)| (time, name.text)))
        };
        assert!(lookups(1) == lookups(1) && lookups(1) != lookups(2));
        // The mean of 1 ÷ period, for periods that are log-uniform from 0.5 to 30 s.
        let rate = (2.0 - 1.0 / 30.0) / 60_f64.ln();
        let share = lookups(1).len() as f64 / (600.0 * 6.0 * 60.0 * rate);
        assert!((0.95..1.05).contains(&share), "{share}");
    }
}
