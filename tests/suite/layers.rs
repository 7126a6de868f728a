//! The table of modules in ARCHITECTURE.md, held against the imports.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

/// From the lowest to the highest.
fn layers() -> Vec<&'static str> {
    let (_, section) = include_str!("../../ARCHITECTURE.md").split_once("\n## Modules\n").unwrap();
    let rows = section.lines().skip_while(|line| !line.starts_with("| `"));
    let cells = rows.map_while(|row| row.split('|').nth(1));
    cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect()
}

/// Without tests, which may use any module.
fn sources(path: PathBuf) -> Vec<(PathBuf, String)> {
    if matches!(path.file_stem().unwrap().to_str(), Some("tests" | "testing" | "bpf")) {
        return Vec::new();
    }
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|it| sources(it.unwrap().path())).collect();
    }
    let text = fs::read_to_string(&path).unwrap();
    vec![(path, text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned())]
}

/// The modules that follow `crate::`, also within braces.
fn imports(text: &str) -> impl Iterator<Item = &str> {
    text.split("crate::").skip(1).flat_map(|rest| {
        let names = rest
            .strip_prefix('{')
            .map_or(vec![rest], |it| it.split('}').next().unwrap().split(',').collect());
        names
            .into_iter()
            .filter_map(|it| it.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next())
    })
}

#[test]
fn each_module_imports_only_from_those_before_it() {
    let (layers, src) = (layers(), Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let mut found = BTreeSet::new();
    for path in fs::read_dir(src).unwrap().map(|entry| entry.unwrap().path()) {
        let module = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if ["lib", "main", "testing"].contains(&&*module) {
            continue;
        }
        let place = layers.iter().position(|it| *it == module).expect(&module);
        for (file, text) in sources(path) {
            for import in imports(&text) {
                assert!(
                    layers[..=place].contains(&import),
                    "{} imports `{import}`",
                    file.display()
                );
            }
        }
        found.insert(module);
    }
    assert_eq!(found, layers.iter().map(ToString::to_string).collect());
}

#[test]
fn imports_are_found_in_each_form() {
    let text = "use crate::a::B;\nuse crate::{c, d_e::F};\nlet x = crate::g();";
    assert_eq!(Vec::from_iter(imports(text)), ["a", "c", "d_e", "g"]);
}

/// A module's path below the crate's root.
type Module = Vec<String>;

/// The paths that each file names, as they are written: those in `use` lines, and those that begin with `super` or
/// `crate`.
struct Crate(BTreeMap<Module, Vec<String>>);

impl Crate {
    fn of(files: impl IntoIterator<Item = (PathBuf, String)>) -> Self {
        let [comment, path] = [
            r"(?m)^\s*//.*",
            r"(?m)^\s*(?:pub\S* )?use ([^;]+);|\b((?:super|crate)(?:::\w+)+)|\(in [\w:]+\)",
        ]
        .map(|it| Regex::new(it).unwrap());
        let modules = files.into_iter().map(|(file, text)| {
            let (file, text) = (file.with_extension(""), comment.replace_all(&text, ""));
            let names = file.iter().map(|it| it.to_str().unwrap().to_owned());
            let trees = path.captures_iter(&text).filter_map(|it| it.get(1).or(it.get(2)));
            let paths = trees.flat_map(|it| without_braces(it.as_str())).collect();
            (names.filter(|it| it != "mod" && it != "lib").collect(), paths)
        });
        Self(modules.collect())
    }

    fn read() -> Self {
        let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let files = sources(src.clone()).into_iter().filter(|it| !it.0.ends_with("help.txt"));
        Self::of(files.map(|(file, text)| (file.strip_prefix(&src).unwrap().into(), text)))
    }

    /// The module that defines what `path` names, through any re-exports. `None` for another crate.
    fn resolve(&self, from: &Module, path: &str) -> Option<Module> {
        let mut module = from.clone();
        for (index, name) in path.split(" as ").next().unwrap().split("::").enumerate() {
            let child = [&module[..], &[name.to_owned()]].concat();
            match name {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                "self" => {}
                _ if self.0.contains_key(&child) => module = child,
                _ if index == 0 => return None,
                _ => {
                    let mut paths = self.0[&module].iter();
                    let export = paths.find(|it| it.rsplit([':', ' ']).next() == Some(name));
                    return export.map_or(Some(module.clone()), |it| self.resolve(&module, it));
                }
            }
        }
        Some(module)
    }

    /// The modules that are in an import circle. A file may use what a `mod.rs` above it defines, except within `pods`.
    fn circles(&self) -> Vec<String> {
        let needs = |module: &Module| {
            let is_allowed = |other: &Module| {
                other == module || module.starts_with(other) && module[0] != "pods"
            };
            let found = self.0[module].iter().filter_map(|path| self.resolve(module, path));
            BTreeSet::from_iter(found.filter(|it| !is_allowed(it)))
        };
        let mut graph = BTreeMap::from_iter(self.0.keys().map(|it| (it.clone(), needs(it))));
        // A module is in no circle if it needs none of those that are left, or if none of them needs it.
        loop {
            let before = graph.clone();
            graph.retain(|module, needs| {
                needs.iter().any(|it| before.contains_key(it))
                    && before.values().any(|it| it.contains(module))
            });
            if graph.len() == before.len() {
                return graph.keys().map(|it| it.join("::")).collect();
            }
        }
    }
}

/// Turns `a::{b, c::{d, e}}` into `a::b`, `a::c::d` and `a::c::e`.
fn without_braces(tree: &str) -> Vec<String> {
    let (mut prefixes, mut paths) = (Vec::new(), Vec::new());
    for piece in tree.split_inclusive(['{', '}', ',']).map(str::trim) {
        let name = piece.trim_end_matches(['{', '}', ',']).trim();
        if piece.ends_with('{') {
            prefixes.push(name);
        } else if !name.is_empty() {
            paths.push(prefixes.concat() + name);
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

#[test]
fn no_files_import_each_other() {
    let code = Crate::read();
    let ports = ["daemon", "ports"].map(String::from).to_vec();
    let found = code.resolve(&ports, "crate::pipeline::Router");
    assert_eq!(found.unwrap(), ["pipeline", "router"]);
    assert_eq!(code.circles(), [""; 0]);
}

#[test]
fn a_circle_is_found_through_re_exports_and_inline_paths() {
    let circles = |second: &str| {
        let files = [
            ("lib.rs", ""),
            ("a/mod.rs", "pub use b::{B, Other};\npub use c::C;\npub struct A;"),
            ("a/b.rs", "use super::{A, C};"),
            ("a/c.rs", second),
        ];
        Crate::of(files.map(|(file, text)| (file.into(), text.into()))).circles()
    };
    assert_eq!(circles("use super::A;\n// use super::B;"), [""; 0]);
    for second in ["use super::B;", "use crate::{a::{A, B as D}};", "fn f(_: super::b::B) {}"] {
        assert_eq!(circles(second), ["a::b", "a::c"], "{second}");
    }
}
