//! Hosts files as they are written, replaced, mounted and saved.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};

use testbed::dns::{self, RecordType, ResponseCode};
use testbed::http;
use testbed::namespace::{bind_mount, isolated};
use testbed::process::command;
use testbed::stream::QueryStream;
use testbed::wait::wait_until;

use super::{ADDRESSES, API, HOSTS, serve};

fn entry(host: u8) -> String {
    format!("198.51.100.{host} {API}\n")
}

fn wait_for_host(server: &testbed::sidecar::Sidecar, host: u8) {
    server.wait_for_addresses(API, &[&format!("198.51.100.{host}")]);
}

#[test]
fn a_file_caught_empty_or_half_written_denies_nothing() {
    let server = serve(HOSTS, "");
    let path = server.site.files.path("hosts");
    let stream = QueryStream::expecting(server.site.dns, API, ADDRESSES);
    // The writer's pause is the fault under test.
    let pause = || std::thread::sleep(Duration::from_millis(300));
    for cut in [0, 7, 20, 45] {
        let mut file = fs::File::create(&path).unwrap();
        file.write_all(&HOSTS.as_bytes()[..cut]).unwrap();
        pause();
        file.write_all(&HOSTS.as_bytes()[cut..]).unwrap();
        drop(file);
        pause();
    }
    fs::write(&path, "").unwrap();
    pause();
    fs::write(&path, format!("{HOSTS}192.0.2.7 last.k8s.local\n")).unwrap();
    server.wait_for_addresses("last.k8s.local", &["192.0.2.7"]);
    // The names that the cut lines made up expire, and take no others with them.
    wait_until("only the file's records to be left", || {
        server.metric("sidecar_dns_source_records", &[]) == 3.0
    });
    stream.finish();
}

#[test]
fn a_start_that_finds_the_file_just_emptied_waits_for_the_writer() {
    let site = crate::site();
    let path = site.files.write("hosts", "");
    let writer = std::thread::spawn(|| {
        std::thread::sleep(Duration::from_millis(300));
        fs::write(path, HOSTS).unwrap();
    });
    assert_eq!(site.start_block("hosts hosts k8s.local").addresses(API), ADDRESSES);
    writer.join().unwrap();
}

#[test]
fn additions_changes_and_removals_are_served() {
    let server = serve(HOSTS, "cache");
    let code = |name| server.rcode(name, RecordType::A);
    assert_eq!(code("new.k8s.local"), ResponseCode::NXDomain);
    server.site.files.write("hosts", format!("{HOSTS}192.0.2.7 new.k8s.local\n"));
    server.wait_for_addresses("new.k8s.local", &["192.0.2.7"]);

    let removed = Instant::now();
    server.site.files.write("hosts", entry(1));
    wait_for_host(&server, 1);
    wait_until("the removed name to go", || code("new.k8s.local") == ResponseCode::NXDomain);
    assert!(removed.elapsed() > Duration::from_secs(1), "it lingers first");
}

#[test]
fn renames_are_followed() {
    let server = serve(HOSTS, "");
    for host in 1..=5 {
        server.site.files.replace("hosts", entry(host));
        wait_for_host(&server, host);
    }
    server.site.files.write("hosts", entry(6));
    wait_for_host(&server, 6);
}

#[test]
fn configmap_swaps_are_followed() {
    let site = crate::site();
    let volume = site.files.path("volume");
    let swap = |version: u8| {
        fs::create_dir_all(volume.join(format!("..{version}"))).unwrap();
        fs::write(volume.join(format!("..{version}/hosts")), entry(version)).unwrap();
        symlink(format!("..{version}"), volume.join("..data_tmp")).unwrap();
        fs::rename(volume.join("..data_tmp"), volume.join("..data")).unwrap();
    };
    swap(1);
    symlink("..data/hosts", volume.join("hosts")).unwrap();
    let server = site.start_block("hosts volume/hosts k8s.local {\nreload 1h\n}");
    for version in 2..=6 {
        swap(version);
        fs::remove_dir_all(volume.join(format!("..{}", version - 1))).unwrap();
        wait_for_host(&server, version);
    }
}

#[test]
fn a_missing_file_is_awaited_and_a_deleted_one_keeps_its_records() {
    let server = crate::site().start_block("hosts not/yet/hosts k8s.local {\nreload 1h\n}");
    server.process.wait_for_log("not/yet/hosts cannot be read: No such file");
    assert_eq!(http::get(server.site.http, "/ready").status, 503);
    let path = server.site.files.write("not/yet/hosts", HOSTS);
    server.wait_for_addresses(API, ADDRESSES);
    assert_eq!(http::get(server.site.http, "/ready").status, 200);

    let stream = QueryStream::expecting(server.site.dns, API, ADDRESSES);
    fs::remove_file(path).unwrap();
    wait_until("the file to be missed for longer than entries linger", || {
        server.metric("sidecar_dns_source_stale_seconds", &[]) > 2.0
    });
    stream.finish();
    assert_eq!(http::get(server.site.http, "/ready").status, 200);
    server.site.files.write("not/yet/hosts", entry(1));
    wait_for_host(&server, 1);
}

#[test]
#[ignore = "needs namespaces"]
fn a_bind_mount_shows_writes_and_is_reported_once_replaced() {
    isolated(|| {
        let site = crate::site();
        bind_mount(&site.files.write("node/hosts", HOSTS), site.files.write("pod/hosts", ""));
        let server = site.start_block("hosts pod/hosts k8s.local {\nreload 1h\n}");
        for host in 1..=3 {
            server.site.files.write("node/hosts", entry(host));
            wait_for_host(&server, host);
        }
        assert_eq!(server.metric("sidecar_dns_hosts_mount_deleted", &[]), 0.0);

        server.site.files.replace("node/hosts", entry(4));
        server.process.wait_for_log("pod/hosts is a mount of a file that was deleted or replaced");
        assert_eq!(server.metric("sidecar_dns_hosts_mount_deleted", &[]), 1.0);
        wait_for_host(&server, 3);
        testbed::process::run(
            command("umount").arg("--lazy").arg(server.site.files.path("pod/hosts")),
        );
    });
}

#[test]
#[ignore = "needs namespaces"]
fn polling_takes_over_without_inotify() {
    let site = crate::site();
    site.files.write("hosts", HOSTS);
    site.write_corefile(".:$PORT {\nbind $IP\nhosts hosts k8s.local {\nreload 1h\n}\n}");
    // This limit belongs to the new user namespace alone.
    let script = "echo 0 > /proc/sys/user/max_inotify_instances && exec \"$0\" -conf Corefile --control control.sock";
    let mut unshare = command("unshare");
    unshare
        .current_dir(site.files.root())
        .args(["--map-root-user", "sh", "-c", script])
        .arg(&site.binary);
    let server = site.start_with(&mut unshare);
    server.process.wait_for_log("with inotify (Too many open files");
    server.site.files.write("hosts", entry(1));
    wait_for_host(&server, 1);
}

#[test]
fn files_as_people_save_them_give_the_clean_files_answers() {
    let clean =
        "192.0.2.5 a_b.k8s.local\nfe80::1 a_b.k8s.local\n192.0.2.7 xn--bcher-kva.k8s.local\n";
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).encode_utf16().flat_map(unit).collect()
    };
    let variants: [(&str, Vec<u8>); 13] = [
        ("CRLF", clean.replace('\n', "\r\n").into()),
        ("CR", clean.replace('\n', "\r").into()),
        ("BOM", format!("\u{feff}{clean}").into()),
        ("UTF-16 LE", utf16(u16::to_le_bytes)),
        ("UTF-16 BE", utf16(u16::to_be_bytes)),
        ("no last newline", clean.trim_end().into()),
        ("upper case", clean.to_uppercase().into()),
        ("trailing dots", clean.replace('\n', ".\n").into()),
        ("comments", clean.replace('\n', "# a.k8s.local\n").into()),
        ("Latin-1 in a comment", [b"# gr\xfc\xdfe\n", clean.as_bytes()].concat()),
        ("an interface", clean.replace("::1", "::1%eth0").into()),
        ("Unicode", clean.replace("xn--bcher-kva", "bücher").replace(' ', "\u{a0}\t").into()),
        ("two blocks", clean.repeat(2).into()),
    ];
    for (variant, bytes) in variants {
        let server = serve(bytes, "");
        assert_eq!(server.addresses("a_b.k8s.local"), ["192.0.2.5"], "{variant}");
        assert_eq!(
            dns::answers(&server.ask("a_b.k8s.local", RecordType::AAAA)),
            ["fe80::1"],
            "{variant}"
        );
        assert_eq!(server.addresses("xn--bcher-kva.k8s.local"), ["192.0.2.7"], "{variant}");
        assert_eq!(server.metric("sidecar_dns_source_skipped_entries", &[]), 0.0, "{variant}");
    }
}

#[test]
fn a_bad_entry_is_skipped_with_its_file_line_and_cause() {
    let long = "x".repeat(64);
    let bad = [
        ("192.0.2.300 a.k8s.local", "`192.0.2.300` is not an IP address"),
        ("192.000.002.010 a.k8s.local", "`192.000.002.010` has a leading zero"),
        ("a.k8s.local 192.0.2.1", "`a.k8s.local` stands before the address"),
        (
            &format!("192.0.2.1 {long}.k8s.local good.k8s.local"),
            &format!("`{long}.k8s.local` is not a name: a label has 64 bytes"),
        ),
        ("192.0.2.1", "`192.0.2.1` has no name"),
        ("192.0.2.1 \x1b[31m.k8s.local", "`\\u{1b}[31m.k8s.local` is not a name"),
    ];
    let server = serve(bad.map(|(line, _)| format!("{line}\n")).concat() + HOSTS, "");
    for (number, (_, cause)) in (1..).zip(bad) {
        server.process.wait_for_log(&format!("[WARNING] hosts:{number}: entry skipped: {cause}"));
    }
    assert_eq!(server.addresses(API), ADDRESSES);
    assert_eq!(server.addresses("good.k8s.local"), ["192.0.2.1"]);
    assert_eq!(server.rcode("a.k8s.local", RecordType::A), ResponseCode::NXDomain);
    assert_eq!(server.metric("sidecar_dns_source_skipped_entries", &[]), 6.0);
}
