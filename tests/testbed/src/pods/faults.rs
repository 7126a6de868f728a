//! Disturbing the server's processes.

use std::time::{Duration, Instant};

use rustix::process::{Pid, kill_process};

use crate::process::{Process, Signal, command};
use crate::wait::{PATIENCE, wait_for, wait_until};

/// Longer than it takes the server to declare an outage, which is 3.5 s at most.
pub const OUTAGE_DELAY: Duration = Duration::from_secs(4);

/// Runs `step` again and again, for a fault that takes this long to show.
pub fn repeat_for(time: Duration, mut step: impl FnMut()) {
    let start = Instant::now();
    wait_for("the time to pass", time + PATIENCE, || {
        step();
        (start.elapsed() >= time).then_some(())
    });
}

/// As at the end of a container, where neither process has time to clean up.
pub fn kill_both_processes(server: &mut Process) {
    let attacher = attacher_of(server);
    server.signal(Signal::STOP);
    kill_process(Pid::from_raw(attacher as i32).unwrap(), Signal::KILL).unwrap();
    wait_until("the attaching process to end", || {
        std::fs::read_to_string(format!("/proc/{attacher}/status")).unwrap().contains("zombie")
    });
    server.kill();
}

/// The process that holds SYS_ADMIN.
pub fn attacher_of(server: &Process) -> u32 {
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", server.pid()));
    children.unwrap().trim().parse().expect("one child")
}

/// Keeps the threads of this name from doing anything, for as long as the result lives.
pub fn freeze_threads(server: &Process, name: &str, limit: usize) -> Process {
    let named = server
        .threads()
        .filter(|it| std::fs::read_to_string(it.join("comm")).unwrap().trim() == name);
    let mut strace = command("strace");
    strace.args(["--inject=all:delay_enter=60s", "--output=/dev/null"]);
    for thread in named.take(limit) {
        strace.arg("--attach").arg(thread.file_name().unwrap());
    }
    let strace = Process::spawn(&mut strace);
    strace.wait_for_log("attached");
    strace
}
