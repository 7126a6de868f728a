//! Who may use the control socket, and what happens when it cannot be had.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use testbed::jail::Jail;
use testbed::namespace::isolated;
use testbed::process::{Process, Signal};
use testbed::sidecar::Site;
use testbed::wait::wait_until;

use super::{assert_fails, parsed, printed};
use crate::site;

const HOSTS: &str = "hosts absent {\n192.0.2.1 a\n}";
const NOBODY: u32 = 65534;

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn it_is_open_before_the_server_says_that_it_serves() {
    let site = site();
    site.write_corefile(&Site::root_block(HOSTS));
    // A pipe that nobody reads holds the server in its start, just after the banner.
    mknodat(CWD, site.files.path("pid"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let server = Process::spawn(site.serve_command().args(["--pidfile", "pid"]));
    server.wait_for_log(" serves ");
    UnixStream::connect(site.files.path("control.sock")).unwrap();
}

#[test]
fn it_is_private_outlives_a_crash_and_goes_with_a_clean_stop() {
    let mut crashed = site().start_block(HOSTS);
    let path = crashed.site.files.path("control.sock");
    assert_eq!(mode(&path), 0o600);
    crashed.process.kill();
    assert_fails(crashed.control(&["status"]), 1, "Is it running");

    let mut server = crashed.site.start_block(HOSTS);
    printed(server.control(&["status"]), 0);
    server.process.signal(Signal::TERM);
    assert!(server.process.wait_for_exit().success() && !path.exists());
}

#[test]
fn a_path_that_is_taken_is_left_alone_until_it_is_free() {
    let first = site().start_block(HOSTS);
    let (site, path) = (site(), first.site.files.path("control.sock"));
    site.write_corefile(&Site::root_block(HOSTS));
    let mut command = site.command();
    let second = site.start_with(command.arg("--control").arg(path));
    second.process.wait_for_log("another server has it");
    assert_eq!(second.addresses("a"), ["192.0.2.1"]);
    let pid = || parsed(first.control(&["status", "--json"]), 0)["pid"].take();
    assert_eq!(pid(), first.process.pid());
    first.process.signal(Signal::TERM);
    second.process.wait_for_log("is open now");
    assert_eq!(pid(), second.process.pid());
}

#[test]
fn a_file_at_the_path_is_kept_and_dns_is_served() {
    let site = site();
    let path = site.files.write("control.sock", "precious");
    let server = site.start_block(HOSTS);
    server.process.wait_for_log("cannot open the control socket");
    assert_eq!(server.addresses("a"), ["192.0.2.1"]);
    assert_eq!(fs::read_to_string(path).unwrap(), "precious");
}

#[test]
fn a_bad_request_gets_an_error_and_an_idle_client_holds_nothing_up() {
    let server = site().start_block(HOSTS);
    let connect = || UnixStream::connect(server.site.files.path("control.sock")).unwrap();
    let _idle: Vec<_> = (0..100).map(|_| connect()).collect();
    for request in ["nonsense\n", "{\"command\":\"reboot\"}\n", &" ".repeat(4096)] {
        let (mut stream, mut reply) = (connect(), String::new());
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        assert!(reply.starts_with(r#"{"Err":"not a request"#), "{reply}");
    }
    printed(server.control(&["status"]), 0);
}

#[test]
#[ignore = "needs ldd namespaces root"]
fn another_user_is_kept_out() {
    isolated(|| {
        let site = site();
        site.write_corefile(&Site::root_block(HOSTS));
        let jail = Jail::new(&site);
        let server = site.start_with(jail.command().args(["--control", "/control.sock"]));
        let status = |user| {
            jail.command_as(user).args(["status", "--control", "/control.sock"]).output().unwrap()
        };
        printed(status(0), 0);
        assert_fails(status(NOBODY), 1, "Permission denied");
        // The server checks its peer too.
        fs::set_permissions(server.site.files.path("control.sock"), Permissions::from_mode(0o666))
            .unwrap();
        assert_fails(status(NOBODY), 1, "cannot ask the server");
    });
}

#[test]
#[ignore = "needs ldd namespaces"]
fn the_default_folder_must_be_the_users_alone() {
    isolated(|| {
        let site = site();
        site.write_corefile(&Site::root_block(HOSTS));
        let (jail, folder) = (Jail::new(&site), site.files.path("tmp/sidecar-dns-0"));
        fs::create_dir(&folder).unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        let server = Process::spawn(&mut jail.command());
        server.wait_for_log("its folder is not this user's alone");
        fs::remove_dir(&folder).unwrap();
        wait_until("the socket", || {
            jail.command().arg("status").output().unwrap().status.success()
        });
        assert_eq!([mode(&folder), mode(&folder.join("control.sock"))], [0o700, 0o600]);
    });
}
