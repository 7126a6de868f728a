//! What a benchmark with a subcommand of its own found.

use std::fmt;

use super::number;

pub struct Measure {
    pub name: String,
    pub target: &'static str,
    pub figure: f64,
}

impl Measure {
    pub fn new(name: impl Into<String>, target: &'static str, figure: f64) -> Self {
        Self { name: name.into(), target, figure }
    }
}

/// Markdown, with the labels on the left and the figures on the right. Without rows it is empty.
pub struct Table {
    head: String,
    rows: String,
}

impl Table {
    pub fn new(labels: &[&str], figures: &[&str]) -> Self {
        let rule = "---|".repeat(labels.len()) + &"--:|".repeat(figures.len());
        let head = format!("|{}|{}|\n|{rule}\n", labels.join("|"), figures.join("|"));
        Self { head, rows: String::new() }
    }

    pub fn add<const N: usize>(&mut self, labels: &[&str], figures: [f64; N]) {
        self.rows += &format!("|{}|{}|\n", labels.join("|"), figures.map(number).join("|"));
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rows.is_empty() {
            true => Ok(()),
            false => writeln!(formatter, "{}{}", self.head, self.rows),
        }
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
