//! The limits of docs/limits.md, each passed by a server that has little memory.

mod admin;
mod files;
mod memory;
mod sizes;
mod tcp;
mod upstream;

use testbed::dns::{self, RecordType};
use testbed::process::command;
use testbed::sidecar::{Sidecar, Site};

use crate::site;

const HOSTS: &str = "192.0.2.1 a.test\n";

/// Of private writable memory, in MiB. Thread stacks count in full.
struct Memory(u64);

/// Less than the largest hosts file.
const LITTLE: Memory = Memory(48);

fn corefile(directives: &str) -> String {
    Site::root_block(&format!("multisocket 1\nhosts hosts test\n{directives}"))
}

/// Serves [`HOSTS`]. An allocation past `memory` ends the server, and so fails the test.
fn capped(memory: Memory, descriptors: u32, directives: &str) -> Sidecar {
    let site = site();
    site.files.write("hosts", HOSTS);
    site.write_corefile(&corefile(directives));
    let server = site.serve_command();
    let mut capped = command("prlimit");
    capped.args([format!("--data={}", memory.0 << 20), format!("--nofile={descriptors}")]);
    capped.arg(server.get_program()).args(server.get_args()).current_dir(site.files.root());
    site.start_with(&mut capped)
}

#[track_caller]
fn assert_serving(server: &Sidecar) {
    let query = dns::query("a.test", RecordType::A);
    for ask in [dns::udp, dns::tcp] {
        assert_eq!(dns::answers(&ask(server.site.dns, &query)), ["192.0.2.1"]);
    }
    assert_eq!(server.metric("coredns_panics_total", &[]), 0.0);
}
