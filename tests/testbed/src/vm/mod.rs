//! Runs a test under another kernel, in QEMU's software emulation.
//!
//! The guest sees the host's files, and its changes to them end with it. QEMU runs in namespaces of its own,
//! so the guest can reach nothing but the API server that a test starts for it.

mod checks;
mod kernel;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

pub use checks::{Check, check_all};
pub use kernel::Kernel;

use crate::cluster::{self, Cluster};
use crate::namespace::{self, current_test, isolated};
use crate::node::NODE_IP;
use crate::node::network::ip;
use crate::process::{Process, command};
use crate::scratch::Scratch;
use crate::wait::wait_for;

const MARKER: &str = "TESTBED_GUEST";
const CLUSTER_FOLDER: &str = "TESTBED_CLUSTER";
/// The guest's last words, before the test's exit code.
const EXIT: &str = "The guest's test exited with";
const TAP: &str = "guest";

#[derive(Debug, Clone, Copy)]
pub enum Cpus {
    /// One CPU whose clock counts a nanosecond for each instruction, and real time only while it is idle.
    /// However slow or busy the host is, the guest meets the same deadlines.
    Steady,
    /// This many, in real time. They get more done, but a busy host makes the guest's timeouts expire.
    RealTime(u8),
}

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub kernel: Kernel,
    pub cpus: Cpus,
    pub memory_mib: u32,
    /// In the host's time. Only a guest that hangs waits it out.
    pub limit: Duration,
}

impl From<Kernel> for Options {
    fn from(kernel: Kernel) -> Self {
        Self { kernel, cpus: Cpus::Steady, memory_mib: 1536, limit: Duration::from_secs(1500) }
    }
}

/// Runs the calling test again in a guest with no network card, where `body` then runs as root.
///
/// The whole guest counts as [`isolated`]. [`check_all`] makes several checks in one boot.
pub fn run(options: impl Into<Options>, body: impl FnOnce()) {
    if is_guest() {
        return body();
    }
    isolated(|| boot(options.into(), None));
}

/// As [`run`], beside an API server that runs outside, because it would take minutes to start in the guest.
///
/// `prepare` runs outside before the boot, and its result lives as long as the guest. In `body`,
/// [`Cluster::start`] with the same options gives this cluster, with copies of its files. The guest's `eth0` has
/// [`NODE_IP`] in a /24, and each side's default route leads to the other.
pub fn run_with_cluster<T>(
    options: impl Into<Options>,
    cluster: cluster::Options,
    prepare: impl FnOnce(&Cluster) -> T,
    body: impl FnOnce(),
) {
    if checks::is_apart() {
        return body();
    }
    if is_guest() {
        crate::process::run(command("modprobe").arg("virtio_net"));
        ip(&format!("address add {NODE_IP}/24 dev eth0"));
        ip("link set eth0 up");
        // The metric leaves room for a test's own default route.
        ip(&format!("route add default via {} metric 100", cluster.address));
        return body();
    }
    isolated(|| {
        ip(&format!("tuntap add {TAP} mode tap"));
        ip(&format!("address add {}/24 dev {TAP}", cluster.address));
        ip(&format!("link set {TAP} up"));
        ip(&format!("route add default via {NODE_IP}"));
        let cluster = Cluster::start(cluster);
        let _prepared = prepare(&cluster);
        cluster.share();
        boot(options.into(), Some(&cluster));
    });
}

pub fn is_guest() -> bool {
    std::env::var_os(MARKER).is_some()
}

/// In a guest with a cluster outside, where that cluster's files are.
pub fn cluster_folder() -> Option<PathBuf> {
    std::env::var_os(CLUSTER_FOLDER).map(PathBuf::from)
}

fn boot(options: Options, cluster: Option<&Cluster>) {
    let files = Scratch::default();
    let initramfs = files.path("initramfs");
    options.kernel.write_initramfs(&main_script(options.kernel, cluster), &initramfs);
    let mut qemu = qemu(options);
    if cluster.is_some() {
        qemu.args(["-netdev", &format!("tap,id=link,ifname={TAP},script=no,downscript=no")]);
        qemu.args(["-device", "virtio-net-pci,netdev=link,romfile="]);
    }
    let mut qemu = Process::spawn(qemu.arg("-initrd").arg(initramfs));
    wait_for("the guest to end", options.limit, || qemu.exit_status());
    let console = qemu.log().replace('\r', "");
    println!("{console}");
    assert!(console.contains(&format!("{EXIT} 0")), "the test failed in the guest");
    assert!(console.contains("1 passed"), "the test did not run in the guest");
}

fn qemu(Options { kernel, cpus, memory_mib, .. }: Options) -> Command {
    let mut qemu = command("qemu-system-x86_64");
    qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"]);
    // Newer vector instructions are slower to emulate than the code that does without them.
    qemu.args(["-cpu", "Westmere", "-m", &memory_mib.to_string()]);
    match cpus {
        Cpus::Steady => qemu.args(["-accel", "tcg", "-icount", "shift=0"]),
        Cpus::RealTime(count) => qemu.args(["-accel", "tcg", "-smp", &count.to_string()]),
    };
    qemu.arg("-virtfs");
    qemu.arg("local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap");
    qemu.arg("-kernel").arg(kernel.image()).arg("-append").arg(
        "console=ttyS0 loglevel=3 panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0 \
         no_timer_check tsc=reliable",
    );
    qemu
}

/// What the guest runs once it has the host's files.
fn main_script(kernel: Kernel, cluster: Option<&Cluster>) -> String {
    let quote = |path: PathBuf| format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"));
    let inherited = ["PATH", "HOME", "RUST_BACKTRACE", checks::FILTER]
        .into_iter()
        .filter_map(|name| Some((name, PathBuf::from(std::env::var_os(name)?))));
    let variables = inherited
        .chain([MARKER, namespace::MARKER].map(|name| (name, "1".into())))
        .chain(cluster.map(|it| (CLUSTER_FOLDER, it.files.root().into())))
        .map(|(name, value)| format!("{name}={}", quote(value)));
    format!(
        "export {variables}
        mkdir -p /lib/modules && mount --bind {modules} /lib/modules && ip link set lo up && cd {folder} &&
            {program} {test} --exact --include-ignored --nocapture </dev/null
        echo \"{EXIT} $?\"
        exec busybox reboot -f",
        variables = Vec::from_iter(variables).join(" "),
        modules = quote(kernel.modules()),
        folder = quote(std::env::current_dir().expect("the working directory")),
        program = quote(std::env::current_exe().expect("this program's path")),
        test = current_test(),
    )
}
