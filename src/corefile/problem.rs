//! Where something stands in a Corefile, and what is wrong with it.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;

/// More would only bury the first ones.
const MAX_PROBLEMS: usize = 200;

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Location {
    pub file: Arc<str>,
    /// Zero stands for the whole file.
    pub line: u32,
    pub text: Arc<str>,
    /// The line's environment variables that gave no text, which is the likely cause of any error on it.
    pub(super) empty_variables: Arc<[String]>,
}

impl Location {
    pub fn whole_file(file: &str) -> Self {
        Self { file: file.into(), ..Self::default() }
    }

    /// A line of another file than the Corefile, such as a zone file.
    pub fn line_of(file: &str, line: u32, text: &str) -> Self {
        Self { line, text: text.into(), ..Self::whole_file(file) }
    }

    pub fn error(&self, message: impl Into<String>) -> Problem {
        let mut message = message.into();
        for name in &*self.empty_variables {
            message += &format!("; the variable ${name} is empty or not set");
        }
        Problem { severity: Severity::Error, at: self.clone(), message, loops_at: None }
    }

    pub fn warning(&self, message: impl Into<String>) -> Problem {
        let message = message.into();
        Problem { severity: Severity::Warning, at: self.clone(), message, loops_at: None }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => out.write_str(&self.file),
            line => write!(out, "{}:{line}", self.file),
        }
    }
}

/// A directive's settings and its place. What a reload keeps depends only on `value`.
#[derive(Debug, Clone, PartialEq)]
pub struct Located<T> {
    pub value: T,
    pub at: Location,
}

impl<T> Deref for Located<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.value
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{at}: {message}")]
pub struct Problem {
    pub severity: Severity,
    pub at: Location,
    pub message: String,
    /// For a warning that a block forwards to an address of its own: that address.
    pub loops_at: Option<SocketAddr>,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Problems {
    listed: Vec<Problem>,
    left_out: usize,
}

impl Problems {
    /// A snippet's problem is listed once, however often the snippet is imported.
    pub fn add(&mut self, problem: Problem) {
        let is_first_error = problem.severity == Severity::Error && !self.has_errors();
        if self.listed.contains(&problem) {
            return;
        }
        if self.listed.len() < MAX_PROBLEMS || is_first_error {
            self.listed.push(problem);
        } else {
            self.left_out += 1;
        }
    }

    pub fn add_all(&mut self, others: Self) {
        others.listed.into_iter().for_each(|problem| self.add(problem));
        self.left_out += others.left_out;
    }

    /// How many came after the list was full.
    pub fn left_out(&self) -> usize {
        self.left_out
    }

    /// Notes the error, if it is one, so that the caller can go on.
    pub fn keep<T>(&mut self, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|problem| self.add(problem)).ok()
    }

    pub fn has_errors(&self) -> bool {
        self.listed.iter().any(|problem| problem.severity == Severity::Error)
    }

    pub fn sort(&mut self) {
        self.listed.sort_by(|a, b| (&a.at.file, a.at.line).cmp(&(&b.at.file, b.at.line)));
    }
}

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self { listed: vec![problem], left_out: 0 }
    }
}

impl FromIterator<Problem> for Problems {
    fn from_iter<I: IntoIterator<Item = Problem>>(found: I) -> Self {
        let mut problems = Self::default();
        found.into_iter().for_each(|problem| problems.add(problem));
        problems
    }
}

impl Deref for Problems {
    type Target = [Problem];
    fn deref(&self) -> &[Problem] {
        &self.listed
    }
}

/// "; did you mean `x`?" if one of `known` is close to `word`, else nothing.
pub fn suggestion(word: &str, known: &[&str]) -> String {
    let word: String = word.chars().take(40).flat_map(char::to_lowercase).collect();
    let distances =
        known.iter().map(|candidate| (strsim::osa_distance(&word, candidate), candidate));
    match distances.min() {
        Some((distance, candidate)) if distance <= (word.len() / 3).max(1) => {
            format!("; did you mean `{candidate}`?")
        }
        _ => String::new(),
    }
}
