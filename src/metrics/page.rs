//! Collects samples for one scrape.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

use super::{GLOBAL, Label, counter, help};

type Labels<'a> = &'a [Label<'a>];
type Samples = BTreeMap<Vec<(&'static str, String)>, Metric>;

/// The samples of one scrape: one for each name and set of labels, since Prometheus rejects a page with duplicates.
#[derive(Default)]
pub struct Page(BTreeMap<&'static str, (MetricType, Samples)>);

impl Page {
    fn sample(&mut self, name: &'static str, kind: MetricType, labels: Labels<'_>) -> &mut Metric {
        let mut labels: Vec<_> = labels.iter().map(|&(name, it)| (name, it.to_owned())).collect();
        labels.sort();
        self.0.entry(name).or_insert((kind, Samples::new())).1.entry(labels).or_default()
    }

    pub fn gauge(&mut self, name: &'static str, labels: Labels<'_>, value: f64) {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        self.sample(name, MetricType::GAUGE, labels).set_gauge(gauge);
    }

    /// Sets a counter to a total that is kept elsewhere, so that reporting it twice does not double it.
    pub fn counter_at(&mut self, name: &'static str, labels: Labels<'_>, value: u64) {
        let mut counter = Counter::default();
        counter.set_value(value as f64);
        self.sample(name, MetricType::COUNTER, labels).set_counter(counter);
    }

    /// Adds to what the page has already.
    pub fn counter(&mut self, name: &'static str, labels: Labels<'_>, value: u64) {
        let before = self.sample(name, MetricType::COUNTER, labels).get_counter().get_value();
        self.counter_at(name, labels, before as u64 + value);
    }

    /// `counts` has one more than `bounds`, and is not cumulative.
    pub fn histogram(
        &mut self,
        name: &'static str,
        labels: Labels<'_>,
        bounds: Vec<f64>,
        counts: &[u64],
        sum: f64,
    ) {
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
        self.sample(name, MetricType::HISTOGRAM, labels).set_histogram(histogram);
    }

    /// These samples and all the counters, in Prometheus's text format. Each also gets the label `common`.
    pub fn render(mut self, common: Option<Label<'_>>) -> String {
        counter::for_each_total(|name, labels, total| self.counter(name, labels, total));
        let mut families = GLOBAL.registry.gather();
        for (name, (kind, samples)) in self.0 {
            let mut family = MetricFamily::default();
            family.set_name(name.into());
            family.set_help(help(name).into());
            family.set_field_type(kind);
            for (labels, mut metric) in samples {
                metric.set_label(labels.into_iter().map(label_pair).collect());
                family.mut_metric().push(metric);
            }
            families.push(family);
        }
        if let Some((name, value)) = common {
            for metric in families.iter_mut().flat_map(|it| it.mut_metric()) {
                let mut labels = metric.take_label();
                labels.push(label_pair((name, value.into())));
                metric.set_label(labels);
            }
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
