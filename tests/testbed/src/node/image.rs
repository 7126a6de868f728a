//! Container images, built with no registry and no network.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::{command, find_program, run};
use crate::scratch::Scratch;

/// What the stand-in builder borrows from this machine, beside the Rust toolchain.
const SYSTEM: [&str; 7] = [
    "/etc/alternatives",
    "/usr/bin",
    "/usr/include",
    "/usr/lib",
    "/usr/lib64",
    "/usr/libexec",
    "/usr/sbin",
];

/// A buildah store, for one user at a time. Its layers and cache mounts last as long as its folder.
pub struct Store {
    folder: PathBuf,
    _turn: File,
}

impl Store {
    pub fn open(folder: &Path) -> Self {
        fs::create_dir_all(folder.join("tmp")).expect("create an image store");
        let turn = super::lock(&folder.join("lock"));
        // Or buildah leaves a lock file in /etc.
        let config = format!("[network]\nnetwork_config_dir = {:?}\n", folder.join("tmp"));
        fs::write(folder.join("containers.conf"), config).expect("configure buildah");
        Self { folder: folder.to_owned(), _turn: turn }
    }

    pub fn buildah(&self) -> Command {
        let mut buildah = command("buildah");
        buildah.env("CONTAINERS_CONF", self.folder.join("containers.conf"));
        buildah.env("TMPDIR", self.folder.join("tmp")).args(["--storage-driver", "vfs"]);
        buildah
            .arg("--root")
            .arg(self.folder.join("root"))
            .arg("--runroot")
            .arg(self.folder.join("run"));
        buildah
    }

    fn build(&self, tag: &str) -> Command {
        let mut build = self.buildah();
        build.args(["bud", "--isolation", "chroot", "--pull-never", "--layers", "--tag", tag]);
        build
    }

    /// Builds the Dockerfile in `checkout`, on a builder made of this machine's own compilers.
    pub fn build_product(&self, checkout: &Path, tag: &str) {
        let builder = Scratch::default();
        let certificates = "/etc/ssl/certs/ca-certificates.crt";
        copy_into(&builder, certificates.as_ref(), certificates);
        // A new compiler then makes a new image, whose layers are not in the cache.
        builder.write("root/version", run(command("rustc").arg("--version")));
        builder.write("root/tmp/.keep", "");
        for folder in ["bin", "lib", "lib64", "sbin"] {
            symlink(format!("usr/{folder}"), builder.path("root").join(folder)).expect("link");
        }
        let environment = "PATH=/rust/bin:/usr/bin:/usr/sbin CARGO_HOME=/cargo";
        let instructions = format!("ENV {environment} CARGO_NET_OFFLINE=true");
        self.build_from_files("localhost/builder", &builder, &instructions);

        let toolchain = run(command("rustc").args(["--print", "sysroot"]));
        let cargo_home = std::env::var("CARGO_HOME").expect("cargo sets CARGO_HOME for its tests");
        let system = SYSTEM.iter().filter(|folder| Path::new(folder).exists());
        run(self
            .build(tag)
            .args(["--build-arg", "BUILDER=localhost/builder"])
            .args(system.map(|folder| format!("--volume={folder}:{folder}:ro")))
            .arg(format!("--volume={}:/rust:ro", toolchain.trim()))
            .arg(format!("--volume={cargo_home}:/cargo"))
            .arg(checkout));
    }

    /// Like the Dockerfile's image, but around a binary that is built already.
    pub fn build_around(&self, binary: &Path, tag: &str) {
        let context = Scratch::default();
        copy_with_libraries(&context, binary, "/sidecar-dns");
        let capabilities = "cap_dac_override,cap_net_bind_service,cap_net_admin,cap_net_raw,\
                            cap_sys_admin,cap_bpf=p";
        run(command("setcap").arg(capabilities).arg(context.path("root/sidecar-dns")));
        context.write("root/tmp/.keep", "");
        run(command("chmod").arg("1777").arg(context.path("root/tmp")));
        self.build_from_files(tag, &context, "USER 65532:65532\nENTRYPOINT [\"/sidecar-dns\"]");
    }

    /// An image with these programs in `/bin`, and the libraries that they need.
    pub fn build_from_programs(&self, tag: &str, programs: &[&str], entrypoint: &[&str]) {
        let context = Scratch::default();
        for name in programs {
            let program = find_program(name).unwrap_or_else(|| panic!("{name} is not on PATH"));
            copy_with_libraries(&context, &program, &format!("/bin/{name}"));
        }
        self.build_from_files(tag, &context, &format!("ENV PATH=/bin\nENTRYPOINT {entrypoint:?}"));
    }

    fn build_from_files(&self, tag: &str, context: &Scratch, instructions: &str) {
        context.write("Dockerfile", format!("FROM scratch\nCOPY root /\n{instructions}\n"));
        run(self.build(tag).args(["--timestamp", "0"]).arg(context.root()));
    }

    /// Writes an archive that `ctr` and `docker load` read.
    pub fn save(&self, tag: &str, archive: &Path) {
        let destination = format!("docker-archive:{}:{tag}", archive.display());
        run(self.buildah().args(["push", tag, &destination]));
    }
}

fn copy_with_libraries(context: &Scratch, program: &Path, target: &str) {
    copy_into(context, program, target);
    // This fails, and prints no path, for a static program.
    let ldd = command("ldd").arg(program).output().expect("run ldd");
    let words = String::from_utf8_lossy(&ldd.stdout);
    for library in words.split_whitespace().filter(|word| word.starts_with('/')) {
        copy_into(context, library.as_ref(), library);
    }
}

fn copy_into(context: &Scratch, source: &Path, target: &str) {
    fs::copy(source, context.write(&format!("root{target}"), "")).expect("copy a file");
}
