//! Real CoreDNS.

use crate::process::{Process, command};
use crate::sidecar::Site;

pub struct CoreDns {
    pub process: Process,
    /// Its folder, and the addresses that `$IP`, `$PORT` and `$HTTP` stand for.
    pub site: Site,
}

impl CoreDns {
    pub fn start(corefile: &str) -> Self {
        let site = Site::new(command("coredns").get_program());
        site.write_corefile(corefile);
        let process = Process::spawn(site.command().args(["-conf", "Corefile"]));
        // It prints its version once it listens. A probe would be forwarded and counted.
        process.wait_for_log("CoreDNS-");
        Self { process, site }
    }
}
