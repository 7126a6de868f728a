//! Beside real CoreDNS, behind it, and in its place.

mod differences;
mod differential;
mod directive_differences;
mod directives;
mod drop_in;
mod faults;
mod stub;
mod telemetry;

const HOSTS: &str = "\
# Begin host entries managed by kops - do not edit
192.0.2.5\tapi.internal.demo.k8s.local kops-controller.internal.demo.k8s.local
192.0.2.6\tapi.internal.demo.k8s.local
2001:db8::5\tapi.internal.demo.k8s.local
# End host entries managed by kops
";
const API: &str = "api.internal.demo.k8s.local";
const API_ADDRESSES: [&str; 2] = ["192.0.2.5", "192.0.2.6"];
