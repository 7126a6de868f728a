//! `cargo install`, both ways, gives a binary that works away from the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use testbed::process::{command, run};
use testbed::scratch::Scratch;
use testbed::sidecar::Site;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

fn target() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("install")
}

/// Without the variables that cargo gives a test. ring's build script watches them, so ring and all that uses it would
/// be built again, both here and by the next `cargo test`.
fn cargo() -> Command {
    let mut cargo = command("cargo");
    let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];
    for (name, _) in std::env::vars() {
        if prefixes.iter().any(|prefix| name.starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

fn install_and_serve(source: &[&str]) {
    let home = Scratch::default();
    run(cargo()
        .current_dir(home.root())
        .env("CARGO_TARGET_DIR", target())
        // Dependencies that the tests' own build has with the same features are not compiled again.
        .env("CARGO_BUILD_BUILD_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap())
        .env("CARGO_INCREMENTAL", "0")
        .args(["install", "--locked", "--debug", "--root", "."])
        .args(source));

    let site = Site::new(home.path("bin/sidecar-dns"));
    site.files.write("hosts", "192.0.2.5\tapi.internal.demo.k8s.local\n");
    let unused = testbed::net::unique_address().to_string();
    let mut serve = site.command();
    serve.args(["--listen", &site.dns.to_string(), "--hosts", "hosts", "--upstream", &unused]);
    let server = site.start_with(serve.args(["--control", "control.sock"]));
    assert_eq!(server.addresses("api.internal.demo.k8s.local"), ["192.0.2.5"]);
}

#[test]
#[ignore = "needs cargo git"]
fn installs_from_a_git_url() {
    // A repository of the files as they are now, committed or not.
    let repository = target().join("sidecar-dns.git");
    let _ = fs::remove_dir_all(&repository);
    run(command("git").args(["init", "--bare"]).arg(&repository));
    for step in ["add --all", "-c user.name=test -c user.email= commit --no-verify -m snapshot"] {
        let mut git = command("git");
        git.current_dir(CHECKOUT).env("GIT_CONFIG_GLOBAL", "/dev/null");
        run(git.arg("--git-dir").arg(&repository).arg("--work-tree=.").args(step.split(' ')));
    }
    install_and_serve(&["--git", &format!("file://{}", repository.display()), "sidecar-dns"]);
}

#[test]
#[ignore = "needs cargo tar"]
fn installs_from_its_package() {
    run(cargo().current_dir(CHECKOUT).env("CARGO_TARGET_DIR", target()).args([
        "package",
        "--package",
        "sidecar-dns",
        "--locked",
        "--no-verify",
        "--allow-dirty",
    ]));
    let name = concat!("sidecar-dns-", env!("CARGO_PKG_VERSION"));
    let unpacked = Scratch::default();
    let archive = target().join(format!("package/{name}.crate"));
    run(command("tar").current_dir(unpacked.root()).args(["--touch", "-xzf"]).arg(archive));
    install_and_serve(&["--path", unpacked.path(name).to_str().unwrap()]);
}
