//! Compiles the program for pods' interfaces, if that feature is on.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "src/pods/bpf/cache.c";

fn main() {
    println!("cargo::rerun-if-changed=src/pods/bpf");
    if env::var_os("CARGO_FEATURE_KERNEL_CACHE").is_none() {
        return;
    }
    let variable = |name| env::var(name).expect("set by cargo");
    let target = if variable("CARGO_CFG_TARGET_ENDIAN") == "big" { "bpfeb" } else { "bpfel" };
    let status = Command::new("clang")
        .args(["-target", target, "-O2", "-ffreestanding", "-Wall", "-Wextra", "-Werror"])
        // Newer instruction sets need newer kernels.
        .arg("-mcpu=v2")
        // Where Debian keeps <asm/types.h>.
        .arg(format!("-idirafter/usr/include/{}-linux-gnu", env::consts::ARCH))
        .args(["-c", SOURCE, "-o"])
        .arg(Path::new(&variable("OUT_DIR")).join("cache.o"))
        .status()
        .expect("the feature kernel-cache needs clang");
    assert!(status.success(), "clang could not compile {SOURCE}");
}
