//! Child processes that end with the test and show their output when it fails.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

pub use rustix::process::Signal;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, kill_process, setrlimit};
use tempfile::NamedTempFile;

use crate::wait::{PATIENCE, wait_for, wait_until};

/// Looks on PATH, then where Debian keeps servers.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|folder| folder.join(name))
        .find(|candidate| candidate.is_file())
}

#[track_caller]
pub fn command(name: &str) -> Command {
    match find_program(name) {
        Some(path) => Command::new(path),
        None => panic!("{name} is not on PATH; tests/run sets it up"),
    }
}

/// Runs a command to its successful end and gives its standard output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout
}

/// For this process and those that it starts.
pub fn raise_descriptor_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).expect("raise a limit");
}

pub struct Process {
    name: String,
    child: Child,
    output: NamedTempFile,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let output = NamedTempFile::new().expect("create a log file");
        let sink = || fs::File::options().append(true).open(output.path()).expect("open the log");
        let child = command.stdin(Stdio::null()).stdout(sink()).stderr(sink()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let name = command.get_program().to_string_lossy().into_owned();
        Self { name, child, output }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Standard output and standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{} to log {text:?}", self.name), || self.log().contains(text));
    }

    /// Each thread's folder in `/proc`.
    pub fn threads(&self) -> impl Iterator<Item = PathBuf> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).expect("list threads");
        threads.map(|thread| thread.expect("list threads").path())
    }

    #[track_caller]
    fn wait_for_threads(&self, state: &str) {
        let is_in_state = |thread: PathBuf| {
            fs::read_to_string(thread.join("status")).is_ok_and(|it| it.contains(state))
        };
        wait_until(&format!("{} to be {state}", self.name), || self.threads().all(is_in_state));
    }

    /// Until all its threads sleep, so that it has finished what it had begun.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        self.wait_for_threads("S (sleeping)");
    }

    /// Waits for a STOP to take effect: until then, a thread may still answer a query.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("send a signal");
        if signal == Signal::STOP {
            self.wait_for_threads("T (stopped)");
        }
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("poll a child")
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for(&format!("{} to exit", self.name), PATIENCE, || self.exit_status())
    }

    /// Sends SIGTERM, and expects a clean exit.
    #[track_caller]
    pub fn terminate(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.wait_for_exit().success());
    }

    pub fn kill(&mut self) {
        // Both fail only if the child is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(40)..].join("\n");
            eprintln!("--- last output of {} ---\n{tail}", self.name);
        }
    }
}
