//! Collects samples for one scrape.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

use super::{GLOBAL, Label};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Family {
    pub name: &'static str,
    pub help: &'static str,
}

type Labels<'a> = &'a [Label<'a>];
type OwnedLabels = Vec<(&'static str, String)>;

enum Sample {
    Counter(u64),
    Gauge(f64),
    /// `counts` has one more than `bounds`, and is not cumulative.
    Histogram {
        bounds: Vec<f64>,
        counts: Vec<u64>,
        sum: f64,
    },
}

/// Counts with the same labels add up, since Prometheus would reject the page if they stood twice.
#[derive(Default)]
pub struct Page(BTreeMap<Family, BTreeMap<OwnedLabels, Sample>>);

impl Page {
    fn sample(&mut self, family: Family, labels: Labels<'_>, empty: Sample) -> &mut Sample {
        let mut labels: OwnedLabels =
            labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect();
        labels.sort();
        self.0.entry(family).or_default().entry(labels).or_insert(empty)
    }

    pub fn gauge(&mut self, family: Family, labels: Labels<'_>, value: f64) {
        *self.sample(family, labels, Sample::Gauge(0.0)) = Sample::Gauge(value);
    }

    /// Sets a counter that is kept elsewhere, and may be reached more than once.
    pub fn counter_at(&mut self, family: Family, labels: Labels<'_>, value: u64) {
        *self.sample(family, labels, Sample::Counter(0)) = Sample::Counter(value);
    }

    pub fn counter(&mut self, family: Family, labels: Labels<'_>, value: u64) {
        if let Sample::Counter(total) = self.sample(family, labels, Sample::Counter(0)) {
            *total += value;
        }
    }

    pub fn histogram(
        &mut self,
        family: Family,
        labels: Labels<'_>,
        bounds: Vec<f64>,
        more: &[u64],
        more_sum: f64,
    ) {
        let empty = Sample::Histogram { bounds, counts: vec![0; more.len()], sum: 0.0 };
        if let Sample::Histogram { counts, sum, .. } = self.sample(family, labels, empty) {
            counts.iter_mut().zip(more).for_each(|(count, more)| *count += more);
            *sum += more_sum;
        }
    }

    /// These samples and all the counters, in Prometheus's text format.
    pub fn render(mut self) -> String {
        super::counter::collect(&mut self);
        let mut families = GLOBAL.registry.gather();
        for (Family { name, help }, samples) in self.0 {
            let mut family = MetricFamily::default();
            family.set_name(name.into());
            family.set_help(help.into());
            for (labels, sample) in samples {
                let mut metric = Metric::from_label(labels.into_iter().map(label_pair).collect());
                family.set_field_type(sample.fill(&mut metric));
                family.mut_metric().push(metric);
            }
            families.push(family);
        }
        families.sort_by(|a, b| a.name().cmp(b.name()));
        TextEncoder::new()
            .encode_to_string(&families)
            .expect("every family has a name and a sample")
    }
}

fn label_pair((name, value): (&str, String)) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.into());
    pair.set_value(value);
    pair
}

impl Sample {
    fn fill(self, metric: &mut Metric) -> MetricType {
        match self {
            Self::Counter(value) => {
                let mut counter = Counter::default();
                counter.set_value(value as f64);
                metric.set_counter(counter);
                MetricType::COUNTER
            }
            Self::Gauge(value) => {
                let mut gauge = Gauge::default();
                gauge.set_value(value);
                metric.set_gauge(gauge);
                MetricType::GAUGE
            }
            Self::Histogram { bounds, counts, sum } => {
                let buckets = bounds.into_iter().enumerate().map(|(index, bound)| {
                    let mut bucket = Bucket::default();
                    bucket.set_upper_bound(bound);
                    bucket.set_cumulative_count(counts[..=index].iter().sum());
                    bucket
                });
                let mut histogram = Histogram::default();
                histogram.set_bucket(buckets.collect());
                histogram.set_sample_count(counts.iter().sum());
                histogram.set_sample_sum(sum);
                metric.set_histogram(histogram);
                MetricType::HISTOGRAM
            }
        }
    }
}
