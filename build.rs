//! Compiles the kernel cache's program, if that feature is on.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "src/kernel_cache/replay.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    if env::var_os("CARGO_FEATURE_KERNEL_CACHE").is_none() {
        return;
    }
    let variable = |name| env::var(name).expect("set by cargo");
    let target = if variable("CARGO_CFG_TARGET_ENDIAN") == "big" { "bpfeb" } else { "bpfel" };
    let status = Command::new("clang")
        .args(["-target", target, "-O2", "-ffreestanding", "-Wall", "-Wextra", "-Werror"])
        // Where Debian keeps <asm/types.h>.
        .arg(format!("-idirafter/usr/include/{}-linux-gnu", env::consts::ARCH))
        .args(["-c", SOURCE, "-o"])
        .arg(Path::new(&variable("OUT_DIR")).join("replay.o"))
        .status()
        .expect("the feature kernel-cache needs clang");
    assert!(status.success(), "clang could not compile {SOURCE}");
}
