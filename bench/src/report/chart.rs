//! The headline figures as bars, in SVG.

use super::{heading, number};
use crate::figures::{Figures, Metric, Percentile, Summary, Work};
use crate::servers::Kind;

pub const PANELS: [(Work, Metric); 6] = [
    (Work::Pod, Metric::Serial(Percentile::P50)),
    (Work::Local, Metric::Cpu),
    (Work::NewNames, Metric::Serial(Percentile::P50)),
    (Work::Cache, Metric::Cpu),
    (Work::Miss, Metric::Cpu),
    (Work::Memory, Metric::Memory),
];
const MARGIN: usize = 20;
const PANEL_WIDTH: usize = 430;
const LABEL_WIDTH: f64 = 104.0;
const LONGEST_BAR: f64 = 244.0;
const LINE: usize = 22;

struct Panel {
    title: String,
    bars: Vec<(Kind, Summary)>,
}

pub fn draw(figures: &Figures) -> String {
    let panels: Vec<_> =
        PANELS.iter().filter_map(|&(work, metric)| Panel::of(figures, work, metric)).collect();
    let (mut body, mut top) = (String::new(), MARGIN);
    for pair in panels.chunks(2) {
        for (column, panel) in pair.iter().enumerate() {
            let left = MARGIN + column * PANEL_WIDTH;
            body += &format!("<g transform='translate({left} {top})'>\n{}</g>\n", panel.draw());
        }
        top += LINE * (2 + pair.iter().map(|panel| panel.bars.len()).max().unwrap_or(0));
    }
    let (width, height) = (2 * PANEL_WIDTH + MARGIN, top + MARGIN + 4);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
        viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='12' fill='#1f2328'>\n\
        <rect width='100%' height='100%' fill='white'/>\n{body}\
        <text x='{MARGIN}' y='{}' fill='#59636e'>Shorter is better. Bars are medians of the \
        rounds, and lines span their middle half. The bars of echo and relay show lower limits.</text>\n</svg>\n",
        top + 4,
    )
}

impl Panel {
    fn of(figures: &Figures, work: Work, metric: Metric) -> Option<Self> {
        let rows = figures.rows.keys().filter(|row| row.work == work);
        let mut bars: Vec<_> =
            rows.filter_map(|&row| Some((row.server, figures.summary(row, metric)?))).collect();
        bars.retain(|(_, bar)| !bar.is_noisy());
        bars.sort_by(|(_, one), (_, other)| one.value.total_cmp(&other.value));
        let title = format!("{}: {}", work.title(), heading(metric));
        (!bars.is_empty()).then_some(Self { title, bars })
    }

    fn draw(&self) -> String {
        let longest = self.bars.iter().map(|(_, bar)| bar.value).fold(0.0, f64::max);
        // One bad round must not squeeze the bars, so its line is cut at the panel's edge.
        let x = |value: f64| LABEL_WIDTH + LONGEST_BAR * (value / longest).min(1.08);
        let title = &self.title;
        let mut svg = format!("<text y='12' font-size='13' font-weight='bold'>{title}</text>\n");
        for (line, (server, bar)) in self.bars.iter().enumerate() {
            let (colour, weight) = match server {
                Kind::Sidecar | Kind::Kernel => ("#2f81f7", "bold"),
                Kind::Echo | Kind::Relay => ("#dfe3e8", "normal"),
                _ => ("#a5aeb8", "normal"),
            };
            let (top, name, value) = (LINE * (line + 1), server.name(), number(bar.value));
            let (width, least, most) =
                (x(bar.value) - LABEL_WIDTH, x(bar.lower_quartile), x(bar.upper_quartile));
            let (name_end, value_start) = (LABEL_WIDTH - 6.0, most + 6.0);
            svg += &format!(
                "<g transform='translate(0 {top})' font-weight='{weight}'>\
                <text x='{name_end}' y='12' text-anchor='end'>{name}</text>\
                <rect x='{LABEL_WIDTH}' width='{width:.1}' height='16' fill='{colour}'/>\
                <path d='M{least:.1} 8H{most:.1}' stroke='#1f2328'/>\
                <text x='{value_start:.1}' y='12'>{value}</text></g>\n"
            );
        }
        svg
    }
}
