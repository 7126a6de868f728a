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

/// The files of `pods` that a file depends on: its child modules, and those that its `use` lines name.
fn dependencies(file: &Path, text: &str, pods: &Path) -> Vec<PathBuf> {
    let own = file.with_extension("");
    let module = if own.ends_with("mod") { own.parent().unwrap() } else { &own };
    let file_of = |module: &Path| {
        [module.with_extension("rs"), module.join("mod.rs")].into_iter().find(|it| it.is_file())
    };
    let mut found = Vec::new();
    for statement in text.split(';').filter_map(|it| Some(it.rsplit_once("use ")?.1)) {
        let (base, rest) = match statement.split_once("::") {
            Some(("super", rest)) => (module.parent().unwrap(), rest),
            Some(("crate", rest)) if rest.starts_with("pods::") => (pods, &rest["pods::".len()..]),
            _ => continue,
        };
        let (head, names) = rest.split_once('{').unwrap_or((rest, ""));
        for name in names.trim_end_matches(['}', ',', ' ', '\n']).split(',') {
            let path = base.join(format!("{head}{}", name.trim()).replace("::", "/"));
            found.extend(path.ancestors().find_map(file_of));
        }
    }
    let children = text.lines().filter_map(|it| it.trim_start_matches("pub ").strip_prefix("mod "));
    found.extend(children.filter_map(|it| file_of(&module.join(it.trim_end_matches(';')))));
    found
}

/// Only imports of the files that `counts` takes are followed.
#[track_caller]
fn assert_no_circle(folder: &str, counts: impl Fn(&PathBuf) -> bool) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let graph = sources(root.join(folder)).into_iter().map(|(file, text)| {
        let needs = dependencies(&file, &text, &root.join("src/pods"));
        (Vec::from_iter(needs.into_iter().filter(&counts)), file)
    });
    let mut graph = Vec::from_iter(graph);
    assert!(graph.iter().map(|it| it.0.len()).sum::<usize>() > 100, "too few imports were found");
    // Whatever is left once files without dependencies have been taken away, again and again, is in a circle or above one.
    while let Some(leaf) =
        graph.iter().position(|(needs, _)| graph.iter().all(|it| !needs.contains(&it.1)))
    {
        graph.swap_remove(leaf);
    }
    assert_eq!(Vec::from_iter(graph.into_iter().map(|it| it.1)), [] as [PathBuf; 0]);
}

#[test]
fn the_files_of_pods_have_no_import_circle() {
    assert_no_circle("src/pods", |_| true);
}

/// Outside `pods`, a file may also use what its own `mod.rs` has.
#[test]
fn no_files_import_each_other_by_name() {
    assert_no_circle("src", |file| !file.ends_with("mod.rs"));
}
