//! The kernels that `tests/setup` fetches, and the initial file system that boots one.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::process::{command, find_program, run};
use crate::scratch::Scratch;

/// What the guest needs before it can read the host's files. It loads other modules on demand.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

/// One of Debian's. A test names it among its needs, as `linux-6.1`.
#[derive(Debug, Clone, Copy)]
pub enum Kernel {
    /// It charges BPF maps to the limit on locked memory.
    V5_10,
    /// It has no TCX.
    V6_1,
    /// It has TCX and netkit.
    V6_12,
}

impl Kernel {
    pub(super) fn image(self) -> PathBuf {
        let name = match self {
            Self::V5_10 => "linux-5.10",
            Self::V6_1 => "linux-6.1",
            Self::V6_12 => "linux-6.12",
        };
        let link = find_program(name);
        let link = link.unwrap_or_else(|| panic!("{name} is not on PATH; tests/run sets it up"));
        link.canonicalize().expect("follow the link to a kernel")
    }

    /// The folder that stands for `/lib/modules`.
    pub(super) fn modules(self) -> PathBuf {
        self.image().with_file_name("lib/modules")
    }

    /// Writes an archive whose first process ends by running the shell script `main`.
    pub(super) fn write_initramfs(self, main: &str, archive: &Path) {
        let root = Scratch::default();
        let busybox = fs::read(find_program("busybox").expect("a static busybox is on PATH"));
        let busybox = root.write("bin/busybox", busybox.expect("read busybox"));
        for program in [busybox, root.write("init", include_str!("init"))] {
            fs::set_permissions(program, fs::Permissions::from_mode(0o755)).expect("set a mode");
        }
        root.write("main", main);
        for (index, module) in self.boot_modules().iter().enumerate() {
            let plain =
                command("xz").args(["--decompress", "--stdout", "--force", module]).output();
            root.write(&format!("boot-modules/{index:02}.ko"), plain.expect("run xz").stdout);
        }
        let pack = r#"find . | bin/busybox cpio -o -H newc >"$0""#;
        run(command("sh").args(["-ec", pack]).arg(archive).current_dir(root.root()));
    }

    /// Their files, each after those that it depends on.
    fn boot_modules(self) -> Vec<String> {
        let release = fs::read_dir(self.modules()).expect("list the modules").flatten().next();
        let steps = run(command("modprobe")
            .args(["--config=/dev/null", "--show-depends", "--all", "--set-version"])
            .arg(release.expect("a kernel's modules").file_name())
            .arg("--dirname")
            .arg(self.image().parent().expect("a folder"))
            .args(BOOT_MODULES));
        let mut files = Vec::new();
        for file in steps.lines().filter_map(|step| step.strip_prefix("insmod ")) {
            let file = file.trim_end().to_owned();
            if !files.contains(&file) {
                files.push(file);
            }
        }
        files
    }
}
