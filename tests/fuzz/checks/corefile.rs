//! A Corefile: it loads, or each of its problems has a place and a cause.

use std::fs;
use std::path::Path;

use sidecar_dns::internals::{Config, Context, Hosts, decode, quote};
use tempfile::TempDir;

/// Where imports are looked for. It has no folders in it, which [`confined`] relies on.
pub struct Folder(TempDir);

impl Default for Folder {
    fn default() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("block.conf", "imported.test {\n  hosts\n}\n"),
            ("directives", "errors\ncache 30\n"),
            ("itself", "import itself\n"),
            ("open", "a {\n"),
        ] {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Self(folder)
    }
}

impl Folder {
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Returns whether the Corefile was accepted.
    pub fn check(&self, input: &[u8]) -> bool {
        let text = confined(&decode(input));
        let file = self.path().join("Corefile").display().to_string();
        let environment = |name: &str| match name {
            "PORT" => Some("1053".to_owned()),
            "ODD" => Some("a \"b\" {$PORT} }\n#".to_owned()),
            _ => None,
        };
        let context = Context { default_port: 53, environment: &environment };
        let loaded = Config::from_text(&text, &file, &context);
        assert_eq!(loaded.config.is_none(), loaded.problems.has_errors());
        for problem in loaded.problems.iter() {
            assert!(!problem.message.is_empty());
            if *problem.at.file == file && problem.at.line > 0 {
                let line = text.lines().nth(problem.at.line as usize - 1);
                assert_eq!(line, Some(&*problem.at.text), "{problem}");
            }
        }
        if let Some(config) = &loaded.config {
            assert!(!config.blocks.is_empty());
            assert!(config.blocks.iter().all(|block| !block.keys.is_empty()));
            // A reload compares settings, so they must equal themselves.
            assert_eq!(Config::from_text(&text, &file, &context).config.as_ref(), Some(config));
        }
        if let Some(word) = text.lines().next().and_then(|line| Some((line, quote(line)?))) {
            let config = super::config(&format!(". {{\nhosts {}\n}}", word.1));
            assert_eq!(config.blocks[0].all::<Hosts>()[0].file.path, Path::new(word.0));
        }
        loaded.config.is_some()
    }
}

/// Keeps only the slashes of networks (`10.0.0.0/8`) and schemes (`tls://`). So no path is absolute, and
/// one with a slash begins with a folder that does not exist: there is no way out.
pub fn confined(text: &str) -> String {
    let mut kept = String::with_capacity(text.len());
    for character in text.chars() {
        let may_have_slash = kept.ends_with(|last: char| last.is_ascii_digit() || last == ':')
            || kept.ends_with(":/");
        kept.push(if character == '/' && !may_have_slash { '_' } else { character });
    }
    kept
}
