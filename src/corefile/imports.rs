//! Expands `import` and snippets.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::budget::Budget;
use super::lexer::MAX_WORDS;
use super::problem::suggestion;
use super::syntax::{self, Node};
use super::{Problem, Problems, Variables, lexer};
use crate::files;

/// The size limit for one file, and for all that imports add.
const MAX_SIZE: usize = 1 << 20;
const MAX_IMPORT_DEPTH: usize = 10;

pub fn read_corefile(path: &Path) -> io::Result<String> {
    Ok(files::decode(&files::read_limited(path, MAX_SIZE)?).into_owned())
}

/// The server blocks, with no import or snippet left in them.
pub fn expand(
    text: &str,
    file: &str,
    environment: Variables<'_>,
    problems: &mut Problems,
) -> Vec<Node> {
    Expander::new(environment, Files::Ours, problems).run(text, file)
}

/// Like [`expand`], for another server's Corefile, whose files and environment are not available. Variables stay as
/// they are written, and importing a file is an error.
pub fn expand_foreign(text: &str, file: &str, problems: &mut Problems) -> Vec<Node> {
    Expander::new(&|name| Some(format!("{{${name}}}")), Files::Foreign, problems).run(text, file)
}

#[derive(PartialEq)]
enum Files {
    Ours,
    Foreign,
}

/// A file with one server block may leave the braces out.
fn braced(mut nodes: Vec<Node>) -> Vec<Node> {
    if nodes.first().is_some_and(|first| first.body.is_none() && first.name() != "import") {
        nodes[0].body = Some(nodes.split_off(1));
    }
    nodes
}

struct Expander<'a> {
    environment: Variables<'a>,
    files: Files,
    problems: &'a mut Problems,
    snippets: HashMap<String, Vec<Node>>,
    /// What imports may still add, or `None` once a limit has been exceeded.
    room: Option<Size>,
    budget: Rc<Budget>,
}

impl<'a> Expander<'a> {
    fn new(environment: Variables<'a>, files: Files, problems: &'a mut Problems) -> Self {
        let (snippets, budget) = Default::default();
        Self { environment, files, problems, snippets, room: None, budget }
    }

    fn run(mut self, text: &str, file: &str) -> Vec<Node> {
        let nodes = self.parse(text, file);
        self.room = Some(Size { bytes: MAX_SIZE, words: MAX_WORDS - Size::of(&nodes).words });
        self.expand(braced(nodes), true, 0)
    }

    fn parse(&mut self, text: &str, file: &str) -> Vec<Node> {
        let lines = lexer::lex(text, file, self.environment, self.problems);
        syntax::parse(lines, &self.budget, self.problems)
    }

    fn expand(&mut self, nodes: Vec<Node>, top_level: bool, depth: usize) -> Vec<Node> {
        let mut expanded = Vec::new();
        for mut node in nodes {
            let snippet = node.name().strip_prefix('(').and_then(|name| name.strip_suffix(')'));
            if let Some(name) = snippet.filter(|_| top_level && node.words.len() == 1) {
                if self.snippets.insert(name.to_owned(), node.children().to_vec()).is_some() {
                    self.problems.add(node.error("this snippet is defined twice"));
                }
            } else if node.name() != "import" {
                node.body = node.body.map(|body| self.expand(body, false, depth));
                expanded.push(node);
            } else if self.room.is_some() {
                let imported = self.import(&node, depth);
                let imported = self.problems.keep(imported).unwrap_or_default();
                expanded.extend(self.expand(imported, top_level, depth + 1));
            }
        }
        expanded
    }

    fn import(&mut self, node: &Node, depth: usize) -> Result<Vec<Node>, Problem> {
        let pattern = node.single("SNIPPET|FILE|GLOB")?;
        node.no_options()?;
        if depth == MAX_IMPORT_DEPTH {
            self.room = None;
            return Err(node.error(format!(
                "imports go more than {MAX_IMPORT_DEPTH} deep; does one import itself?"
            )));
        }
        if let Some(snippet) = self.snippets.get(pattern).cloned() {
            self.spend(node, Size::of(&snippet))?;
            return Ok(snippet);
        }
        if self.files == Files::Foreign {
            return Err(node.at.error("`import` adds files that only CoreDNS can read"));
        }
        let mut nodes = Vec::new();
        for path in matching_files(node, pattern)? {
            // A pipe would hold up a reload for ever.
            let bytes = files::read_regular(&path, MAX_SIZE).map_err(|error| {
                let snippets: Vec<_> = self.snippets.keys().map(String::as_str).collect();
                let hint = suggestion(pattern, &snippets);
                node.error(format!(
                    "no snippet has that name, and {} cannot be read: {error}{hint}",
                    path.display()
                ))
            })?;
            let parsed = self.parse(&files::decode(&bytes), &path.display().to_string());
            self.spend(node, Size { bytes: bytes.len(), ..Size::of(&parsed) })?;
            nodes.extend(parsed);
        }
        Ok(nodes)
    }

    fn spend(&mut self, node: &Node, size: Size) -> Result<(), Problem> {
        let left = self.room.take().unwrap_or_default();
        let bytes = left.bytes.checked_sub(size.bytes + 1);
        let words = left.words.checked_sub(size.words);
        self.room = Some(Size {
            bytes: bytes.ok_or_else(|| node.error("imports add more than 1 MiB"))?,
            words: words.ok_or_else(|| {
                node.error(format!("with its imports the Corefile has more than {MAX_WORDS} words"))
            })?,
        });
        Ok(())
    }
}

#[derive(Default)]
struct Size {
    bytes: usize,
    words: usize,
}

impl Size {
    fn of(nodes: &[Node]) -> Self {
        let mut size = Self::default();
        for node in nodes {
            let body = Self::of(node.children());
            size.bytes += body.bytes + node.words.iter().map(|word| word.len() + 1).sum::<usize>();
            size.words += body.words + node.words.len();
        }
        size
    }
}

/// The files that match `pattern`, relative to the importing file. A glob may match none, as with an optional
/// ConfigMap.
fn matching_files(node: &Node, pattern: &str) -> Result<Vec<PathBuf>, Problem> {
    let folder = Path::new(&*node.at.file).parent().unwrap_or(Path::new(""));
    let path = folder.join(pattern);
    match pattern.matches(['*', '?', '[']).count() {
        0 => return Ok(vec![path]),
        1 => {}
        _ => return Err(node.error("a glob may have only one wildcard")),
    }
    let escaped = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches =
        glob::glob_with(&escaped.to_string_lossy(), options).map_err(|error| node.error(error))?;
    Ok(matches.flatten().filter(|path| !path.is_dir()).collect())
}
