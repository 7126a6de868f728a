//! Our own names, from hosts files.

mod answers;
mod clients;
mod hosts_copy;
mod hosts_file;
mod http_addresses;
mod lifecycle;
mod quick_start;
mod reload;
mod strict_clients;

use testbed::sidecar::Sidecar;

const API: &str = "api.internal.demo.k8s.local";
const HOSTS: &str =
    "192.0.2.5\tapi.internal.demo.k8s.local\n192.0.2.6\tapi.internal.demo.k8s.local\n";
const ADDRESSES: &[&str] = &["192.0.2.5", "192.0.2.6"];

/// Serves `k8s.local` from a file named `hosts`. It polls too seldom to hide a missed event.
fn serve(hosts: impl AsRef<[u8]>, more_directives: &str) -> Sidecar {
    let site = crate::site();
    site.files.write("hosts", hosts);
    site.start_block(&format!("hosts hosts k8s.local {{\nttl 30\nreload 1h\n}}\n{more_directives}"))
}
