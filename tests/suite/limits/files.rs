use std::fs::{self, File};
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use testbed::process::Signal;
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_for, wait_until};

use super::{HOSTS, LITTLE, Memory, assert_serving, capped, corefile};

#[track_caller]
fn assert_refuses_hosts(server: &Sidecar, cause: &str) {
    wait_for(cause, 5 * PATIENCE, || server.process.log().contains(cause).then_some(()));
    assert_eq!(server.metric("sidecar_dns_source_synced", &[]), 0.0);
    assert_eq!(server.metric("sidecar_dns_source_records", &[]), 1.0);
    assert_serving(server);

    server.site.files.replace("hosts", format!("{HOSTS}192.0.2.2 new.test\n"));
    server.wait_for_addresses("new.test", &["192.0.2.2"]);
}

#[test]
#[ignore = "needs prlimit"]
fn a_hosts_file_over_64_mib_is_not_read() {
    let server = capped(LITTLE, 256, "");
    let staged = server.site.files.write("staged", "192.0.2.9 a.test\n");
    File::options().write(true).open(&staged).unwrap().set_len((64 << 20) + 1).unwrap();
    fs::rename(staged, server.site.files.path("hosts")).unwrap();
    assert_refuses_hosts(&server, "larger than the limit of 64 MiB; keeping its 1 records");
}

#[test]
#[ignore = "needs prlimit"]
fn a_hosts_file_of_too_many_records_is_not_served() {
    let server = capped(Memory(128), 256, "");
    server.site.files.replace("hosts", format!("192.0.2.9{}", " b".repeat(2_000_001)));
    assert_refuses_hosts(&server, "more than the limit of 2000000 records");
}

#[test]
#[ignore = "needs prlimit"]
fn a_corefile_past_a_limit_is_not_loaded() {
    let server = capped(LITTLE, 256, "");
    let files = &server.site.files;
    files.write("itself", "import itself\n");
    files.write("half", "#".repeat(600_000));
    symlink("/dev/zero", files.path("endless")).unwrap();
    mknodat(CWD, files.path("pipe"), FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
    let snippet =
        |level| format!("(s{}) {{\n{}}}\n", level + 1, format!("import s{level}\n").repeat(30));
    let multiplying = format!("(s0) {{\nlog\n}}\n{}", (0..8).map(snippet).collect::<String>());
    for (refusals, (text, cause)) in (1..).zip([
        (corefile(&"#".repeat(1 << 20)), "Corefile: cannot read the Corefile: it is larger than"),
        (corefile("import itself"), "itself:1: `import`: imports go more than 10 deep"),
        (corefile("import half\nimport half"), "Corefile:9: `import`: imports add more than 1 MiB"),
        (
            corefile("import endless"),
            "endless cannot be read: it is larger than the limit of 1 MiB",
        ),
        (corefile("import pipe"), "pipe cannot be read: it is a pipe"),
        (multiplying + &corefile("import s8"), "with its imports the Corefile has more than 30000"),
        (corefile(&"log\n".repeat(250_000)), "the file has more than 30000 words"),
        (corefile(&"a ".repeat(500_000)), "Corefile:8: the file has more than 30000 words"),
        (corefile(&"a {\n".repeat(1000)), "nested too deeply"),
    ]) {
        let seen = server.process.log().len();
        server.site.write_corefile(&text);
        server.process.signal(Signal::USR1);
        wait_until(cause, || {
            let log = &server.process.log()[seen..];
            log.contains(cause) && log.contains("the old configuration stays in service")
        });
        assert_eq!(server.metric("coredns_reload_failed_total", &[]), f64::from(refusals));
        assert_serving(&server);
    }
}
