//! Cilium compiles its BPF programs on the node. That takes minutes under emulation, so the guest's `clang` sends
//! the arguments and the sources to a real one outside.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::thread;

use testbed::cluster::Cluster;
use testbed::process::command;
use testbed::scratch::Scratch;

/// In the guest, it holds all sources and all headers that the agent writes.
pub const SOURCES: &str = "/var/run/cilium";
const PORT: u16 = 3632;

/// Runs outside the guest. Cilium has the compiler write to its standard output.
pub fn serve(cluster: &Cluster) {
    let listener = TcpListener::bind((cluster.options.address, PORT)).unwrap();
    thread::spawn(move || {
        for connection in listener.incoming().flatten().map(OwnedFd::from) {
            thread::spawn(move || {
                let folder = Scratch::default();
                let script = "read -r arguments && tar -xm && exec clang-19 $arguments";
                let mut compiler = command("sh");
                compiler.args(["-c", script]).current_dir(folder.root());
                compiler.stdin(connection.try_clone().unwrap()).stdout(connection).status().unwrap()
            });
        }
    });
}

/// Gives a folder for the front of the agent's PATH.
pub fn install(cluster: &Cluster) -> PathBuf {
    let script = format!(
        r#"#!/bin/sh
        cd {SOURCES} && {{
            echo "$*" | sed 's|{SOURCES}|.|g'
            find . -name '*.[ch]' | tar -c --files-from=-
        }} | busybox nc {address} {PORT}"#,
        address = cluster.options.address,
    );
    let clang = cluster.files.write("compiler/clang", script);
    fs::set_permissions(clang, Permissions::from_mode(0o755)).unwrap();
    cluster.files.path("compiler")
}
