//! Slice changes, a dying API server, and the state file's misfortunes.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};
use testbed::cluster::{self, Cluster};
use testbed::dns::{self, RecordType};
use testbed::net::unique_address;
use testbed::process::{Signal, command, run};
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::wait_for;

use super::model::{self, Addresses, Model, Source};
use super::{Fault, SETTLE_LIMIT, World, pause};
use crate::question::address;
use crate::slice;

const NAME: &str = "service.internal.demo.k8s.local";
const DISK: &str = "state";
const DISK_SIZE: usize = 256 << 10;
const STATE: &str = "state/endpoints.json";

pub const FAULTS: &[Fault<Kube>] = &[
    ("slices: churn", |kube, world, rng| {
        for _ in 0..rng.u32(5..40) {
            kube.change(world, rng);
            pause(rng, 100);
        }
        world.settle(Source::Slices);
    }),
    ("slices: delete and create", |kube, world, rng| {
        kube.expect(&mut world.model(), Addresses::new());
        kube.cluster.call("DELETE", slice::PATH, &Value::Null);
        world.settle(Source::Slices);
        let addresses = kube.draw(&mut world.model(), rng);
        kube.cluster.call("POST", slice::COLLECTION, &slice::with(addresses));
        world.settle(Source::Slices);
    }),
    ("slices: kill the API server", |kube, world, rng| {
        kube.cluster.kill_apiserver();
        pause(rng, 3000);
        kube.cluster.start_apiserver();
        kube.change(world, rng);
        world.settle(Source::Slices);
    }),
    ("state file: fill its disk", Kube::fill_disk),
    ("state file: kill a server as it writes", Kube::kill_writer),
];

pub struct Kube {
    cluster: Cluster,
    /// A small file system for the long-lived server's state file.
    disk: PathBuf,
    draws: u32,
    /// Home of the servers that get killed. Each finds what the last one left.
    doomed: Option<Site>,
}

impl Kube {
    pub fn start(site: &Site, model: &mut Model, rng: &mut Rng) -> Self {
        let disk = site.files.path(DISK);
        fs::create_dir(&disk).expect("create a folder");
        let size = format!("size={DISK_SIZE}");
        run(command("mount").args(["-t", "tmpfs", "-o", &size, "tmpfs"]).arg(&disk));
        let cluster = Cluster::start(cluster::Options::default());
        let mut kube = Self { cluster, disk, draws: 0, doomed: Some(Site::new(&site.binary)) };
        let addresses = kube.draw(model, rng);
        kube.cluster.call("POST", slice::COLLECTION, &slice::with(addresses));
        kube
    }

    pub fn directive(&self) -> String {
        directive(&self.cluster.admin_kubeconfig())
    }

    fn expect(&self, model: &mut Model, addresses: Addresses) {
        let apiserver = self.cluster.address().ip().to_string().parse().expect("IPv4");
        let records = [(NAME.to_owned(), addresses), (self.cluster.host(), [apiserver].into())];
        model.publish(Source::Slices, records.into());
    }

    /// Addresses that were never used before, which the model then expects.
    fn draw(&mut self, model: &mut Model, rng: &mut Rng) -> Addresses {
        self.draws += 1;
        let addresses: Addresses =
            (0..rng.u32(1..=3)).map(|nth| address(self.draws, nth)).collect();
        self.expect(model, addresses.clone());
        addresses
    }

    fn change(&mut self, world: &World, rng: &mut Rng) -> Addresses {
        let addresses = self.draw(&mut world.model(), rng);
        self.cluster.call("PUT", slice::PATH, &slice::with(addresses.clone()));
        addresses
    }

    fn fill_disk(&mut self, world: &World, rng: &mut Rng) {
        let site = &world.server.site;
        let old = self.change(world, rng);
        await_saved(site, &old);
        let filler = self.disk.join("filler");
        let refusal = fs::write(&filler, vec![0; DISK_SIZE]).expect_err("the disk to fill");
        assert_eq!(refusal.kind(), ErrorKind::StorageFull);

        let new = self.change(world, rng);
        world.settle(Source::Slices);
        pause(rng, 1000);
        self.check_state(site, [&old, &new]);
        fs::remove_file(filler).expect("free the disk");
        await_saved(site, &new);
    }

    /// A SIGKILL would hardly ever land inside the write. Under a limit on file size, the kernel
    /// ends the process just as abruptly, at the byte that we choose.
    fn kill_writer(&mut self, world: &World, rng: &mut Rng) {
        let site = self.doomed.take().expect("a site");
        site.write_corefile(&Site::root_block(&self.directive()));
        let serve = site.serve_command();
        // Its log goes through a pipe, which the limit does not apply to.
        let mut piped = command("bash");
        piped.current_dir(site.files.root()).args(["-c", r#"exec "$0" "$@" > >(cat) 2>&1"#]);
        let Sidecar { mut process, site } =
            site.start_with(piped.arg(serve.get_program()).args(serve.get_args()));
        let old = self.change(world, rng);
        await_saved(&site, &old);

        let pid = Pid::from_raw(process.pid() as i32);
        for (resource, bytes) in [(Resource::Core, 0), (Resource::Fsize, rng.u64(..300))] {
            let limit = Rlimit { current: Some(bytes), maximum: Some(bytes) };
            prlimit(pid, resource, limit).expect("set a limit");
        }
        let new = self.change(world, rng);
        assert_eq!(process.wait_for_exit().signal(), Some(Signal::XFSZ.as_raw()));
        self.check_state(&site, [&old, &new]);
        self.doomed = Some(site);
        world.settle(Source::Slices);
    }

    /// A server that finds no API server must give one of these from a copy of the state file.
    fn check_state(&self, origin: &Site, possible: [&Addresses; 2]) {
        let site = Site::new(&origin.binary);
        site.files.write(STATE, fs::read(origin.files.path(STATE)).expect("read the state file"));
        let nowhere = format!("https://{}", unique_address());
        let kubeconfig = self.cluster.kubeconfig_for(&nowhere, json!({ "token": "unused" }));
        let kubeconfig = site.files.write("kubeconfig", kubeconfig);
        let reply = site.start_block(&directive(&kubeconfig)).ask(NAME, RecordType::A);
        assert!(
            possible.contains(&&model::addresses(&reply)),
            "a start from the state file gives {:?} {:?}, and not one of {possible:?}",
            reply.metadata.response_code,
            dns::answers(&reply),
        );
    }
}

impl Drop for Kube {
    fn drop(&mut self) {
        // A mount point would keep the server's folder from being removed.
        let _ = command("umount").arg("--lazy").arg(&self.disk).output();
    }
}

fn directive(kubeconfig: &Path) -> String {
    let (kubeconfig, service) = (kubeconfig.display(), slice::SERVICE);
    format!(
        "endpoints k8s.local {{\nkubeconfig {kubeconfig}\nservice {service} {NAME}\nstate {STATE}\n}}"
    )
}

fn await_saved(site: &Site, addresses: &Addresses) {
    wait_for(&format!("the state file to hold {addresses:?}"), SETTLE_LIMIT, || {
        let state = fs::read_to_string(site.files.path(STATE)).ok()?;
        addresses.iter().all(|address| state.contains(&format!("\"{address}\""))).then_some(())
    });
}
