//! The table of modules in ARCHITECTURE.md, held against the imports.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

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
