//! The manual agrees with the binary.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use testbed::pki::Authority;
use testbed::process::run;

use crate::site;

/// What the manifests give to the Corefiles that the pages quote.
const ENVIRONMENT: [(&str, &str); 5] = [
    ("CLUSTER_NAME", "demo.k8s.local"),
    ("CLUSTER_DOMAIN", "cluster.local"),
    ("CLUSTER_DNS", "100.64.0.10"),
    ("LOCAL_IP", "169.254.20.11"),
    ("NODE_IP", "192.0.2.10"),
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// A page under docs/.
#[track_caller]
pub fn page(name: &str) -> String {
    fs::read_to_string(root().join("docs").join(name))
        .unwrap_or_else(|error| panic!("docs/{name}: {error}"))
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let paths = ["*.md", "docs/**/*.md"].into_iter().flat_map(|pattern| {
        let root = glob::Pattern::escape(root().to_str().unwrap());
        glob::glob(&format!("{root}/{pattern}")).unwrap().map(Result::unwrap)
    });
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

/// An example that means to draw a warning quotes it in a comment: `# warning: TEXT`.
#[test]
fn every_corefile_is_valid() {
    let site = site();
    let authority = site.files.write("ca.pem", Authority::default().certificate());
    let mut checked = 0;
    let mut faults = Vec::new();
    for (path, text) in pages() {
        for fenced in text.split("```corefile\n").skip(1) {
            let corefile = fenced.split("```").next().unwrap();
            site.files.write("Corefile", corefile);
            let mut check = site.command();
            check.args(["check", "--json"]).envs(ENVIRONMENT).env("SSL_CERT_FILE", &authority);
            if let Some((_, service)) = corefile.split_once("bind service://") {
                check.args(["--intercept", service.lines().next().unwrap()]);
            }
            let report: Value = serde_json::from_slice(&check.output().unwrap().stdout).unwrap();
            let intended = |message: &str| {
                let mut quoted = corefile.lines().filter_map(|line| line.split_once("# warning: "));
                // An example's files are on the reader's machine.
                message.contains("does not exist yet")
                    || quoted.any(|(_, warning)| message.contains(warning))
            };
            for problem in report["problems"].as_array().unwrap() {
                if problem["severity"] == "error" || !intended(problem["message"].as_str().unwrap())
                {
                    faults.push(format!("{}: {problem} in\n{corefile}", path.display()));
                }
            }
            checked += 1;
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(checked > 20, "only {checked} Corefiles were found");
}

#[test]
fn every_directive_has_a_section_and_an_example() {
    let page = page("directives.md");
    let examples = page.split("```corefile\n").skip(1).filter_map(|rest| rest.split("```").next());
    let used: Vec<_> =
        examples.flat_map(str::lines).filter_map(|line| line.split_whitespace().next()).collect();
    for directive in run(site().command().arg("-plugins")).lines() {
        let start = format!("\n## {directive}\n\n```text\n{directive}");
        let (_, rest) = page.split_once(&start).unwrap_or_else(|| panic!("no {start}"));
        let section = rest.split("\n## ").next().unwrap();
        let meaning = section.split("```").nth(1).unwrap();
        assert!(!meaning.trim().is_empty(), "nothing says what {directive} does");
        assert!(used.contains(&directive), "no example has {directive}");
        assert!(page.contains(&format!("](#{directive})")), "the index lacks {directive}");
    }
}

#[test]
fn every_subcommand_and_flag_is_on_the_page_and_has_an_example() {
    let (site, page) = (site(), page("command-line.md"));
    let main = run(site.command().arg("--help"));
    let listed = main.lines().skip_while(|line| *line != "Commands:").skip(1);
    let subcommands: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(subcommands.contains(&"explain"), "{main}");
    let mut helps = vec![main.clone()];
    for name in subcommands.into_iter().filter(|name| *name != "help") {
        let help = run(site.command().args([name, "--help"]));
        assert!(help.contains(&format!("\n  sidecar-dns {name} ")), "no example in {help}");
        assert!(page.contains(&format!("sidecar-dns {name}")), "the page lacks {name}");
        helps.push(help);
    }
    for word in helps.iter().flat_map(|help| help.split([' ', '\n', '[', ',', ';'])) {
        // CoreDNS's flags are on the page with one dash.
        assert!(!word.starts_with("--") || page.contains(&word[1..]), "the page lacks {word}");
    }
}
