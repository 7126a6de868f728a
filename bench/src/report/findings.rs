//! What a run of `transparent` or `services` found.

use super::number;

pub struct Measure {
    pub name: &'static str,
    pub target: &'static str,
    pub figure: f64,
}

impl Measure {
    pub fn new(name: &'static str, target: &'static str, figure: f64) -> Self {
        Self { name, target, figure }
    }
}

pub struct Findings {
    /// Markdown that goes before the measures.
    pub tables: String,
    pub measures: Vec<Measure>,
}

impl Findings {
    pub fn with_targets(&self) -> String {
        let row = |it: &Measure| format!("|{}|{}|{}|\n", it.name, it.target, number(it.figure));
        let rows = String::from_iter(self.measures.iter().map(row));
        format!("{}|Measure|Target|Figure|\n|---|--:|--:|\n{rows}", self.tables)
    }

    pub fn for_the_manual(&self) -> String {
        let row = |it: &Measure| format!("|{}|{}|\n", it.name, number(it.figure));
        let rows = String::from_iter(self.measures.iter().map(row));
        format!("{}|Measure|Figure|\n|---|--:|\n{rows}", self.tables)
    }
}
