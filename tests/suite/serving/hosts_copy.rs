//! `copy-hosts`, with the folder `etc` in place of the node's `/etc`.

use std::fs;
use std::os::unix::fs::symlink;

use testbed::process::{Process, run};
use testbed::sidecar::Site;
use testbed::wait::wait_until;

const ARGUMENTS: [&str; 5] = ["copy-hosts", "etc", "copy/hosts", "--fallback", "mount"];

fn site() -> Site {
    let site = crate::site();
    for folder in ["etc", "copy"] {
        fs::create_dir(site.files.path(folder)).unwrap();
    }
    site.files.write("mount", "mounted");
    site
}

fn watch(site: &Site) -> Process {
    Process::spawn(site.command().args(ARGUMENTS).arg("--watch"))
}

fn copy(site: &Site) -> Option<String> {
    fs::read_to_string(site.files.path("copy/hosts")).ok()
}

#[track_caller]
fn wait_for_copy(site: &Site, content: &str) {
    wait_until(content, || copy(site).as_deref() == Some(content));
}

#[test]
fn the_copy_follows_writes_renames_and_a_deletion() {
    let site = site();
    site.files.write("etc/hosts", "first");
    run(site.command().args(ARGUMENTS));
    assert_eq!(copy(&site).as_deref(), Some("first"));

    let mut copier = watch(&site);
    site.files.write("etc/hosts", "written");
    wait_for_copy(&site, "written");
    site.files.replace("etc/hosts", "renamed");
    wait_for_copy(&site, "renamed");

    // The mount may be older than the records that the server has.
    fs::remove_file(site.files.path("etc/hosts")).unwrap();
    copier.wait_for_log("etc/hosts cannot be read");
    wait_until("the copy to go", || copy(&site).is_none());
    site.files.write("etc/hosts", "back");
    wait_for_copy(&site, "back");

    copier.terminate();
}

#[test]
fn links_are_followed_as_on_the_node() {
    for target in ["real/hosts", "/etc/real/hosts"] {
        let site = site();
        site.files.write("etc/real/hosts", "first");
        symlink(target, site.files.path("etc/hosts")).unwrap();
        let _copier = watch(&site);
        wait_for_copy(&site, "first");
        site.files.replace("etc/real/hosts", "renamed");
        wait_for_copy(&site, "renamed");
    }
}

#[test]
fn the_mount_stands_in_for_a_link_out_of_the_folder() {
    let site = site();
    // The container has a file of its own at the link's path.
    symlink(site.files.write("other", "the container's"), site.files.path("etc/hosts")).unwrap();
    let _copier = watch(&site);
    wait_for_copy(&site, "mounted");
    site.files.write("mount", "written");
    wait_for_copy(&site, "written");
    site.files.replace("etc/hosts", "no link");
    wait_for_copy(&site, "no link");
}

#[test]
fn a_failed_write_ends_nothing_and_is_tried_again() {
    let site = site();
    site.files.write("etc/hosts", "first");
    fs::remove_dir(site.files.path("copy")).unwrap();
    run(site.command().args(ARGUMENTS));
    let copier = watch(&site);
    copier.wait_for_log("cannot write copy/hosts");
    fs::create_dir(site.files.path("copy")).unwrap();
    wait_for_copy(&site, "first");
}
