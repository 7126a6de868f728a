//! The server under test.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

use crate::dns::{self, Message, RecordType, ResponseCode};
use crate::net::unique_address;
use crate::process::Process;
use crate::scratch::Scratch;
use crate::wait::wait_until;

/// The control socket of a site's only server.
pub const CONTROL: &str = "control.sock";

/// A server's folder and addresses, before it starts and across restarts.
pub struct Site {
    pub binary: PathBuf,
    /// The server's working directory, so Corefiles can name files in it without a path.
    pub files: Scratch,
    pub dns: SocketAddr,
    pub http: SocketAddr,
}

impl Site {
    pub fn new(binary: impl AsRef<Path>) -> Self {
        let binary = binary.as_ref().to_owned();
        Self { binary, files: Scratch::default(), dns: unique_address(), http: unique_address() }
    }

    /// Fills in `$IP`, `$PORT` and `$HTTP`.
    pub fn expand(&self, text: &str) -> String {
        text.replace("$IP", &self.dns.ip().to_string())
            .replace("$PORT", &self.dns.port().to_string())
            .replace("$HTTP", &self.http.to_string())
    }

    /// A root block on this site's addresses, with probes and metrics, around `directives`.
    pub fn root_block(directives: &str) -> String {
        format!(
            ".:$PORT {{\nbind $IP\nhealth $HTTP\nready $HTTP\nprometheus $HTTP\n{directives}\n}}\n"
        )
    }

    pub fn write_corefile(&self, corefile: &str) {
        self.files.replace("Corefile", self.expand(corefile));
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.current_dir(self.files.root());
        command
    }

    /// The command that serves this site's Corefile.
    pub fn serve_command(&self) -> Command {
        self.serve_command_with(CONTROL)
    }

    /// Servers that share a site need a control socket each.
    pub fn serve_command_with(&self, control: &str) -> Command {
        let mut command = self.command();
        command.args(["-conf", "Corefile", "--control", control]);
        command
    }

    /// Runs a subcommand against the server that has this control socket.
    pub fn control(&self, control: &str, arguments: &[&str]) -> Output {
        self.command()
            .args(arguments)
            .args(["--control", control])
            .output()
            .expect("run a subcommand")
    }

    #[track_caller]
    pub fn wait_until_ready(&self, control: &str) {
        wait_until("the server to be ready", || {
            self.control(control, &["status"]).status.success()
        });
    }

    pub fn start_block(self, directives: &str) -> Sidecar {
        self.start(&Self::root_block(directives))
    }

    pub fn start(self, corefile: &str) -> Sidecar {
        self.write_corefile(corefile);
        let mut command = self.serve_command();
        self.start_with(&mut command)
    }

    /// Runs `command` and waits until this site's DNS address answers.
    pub fn start_with(self, command: &mut Command) -> Sidecar {
        let mut process = Process::spawn(command);
        wait_until("sidecar-dns to answer", || {
            assert_eq!(process.exit_status(), None, "sidecar-dns exited");
            dns::is_answering(self.dns)
        });
        Sidecar { process, site: self }
    }
}

pub struct Sidecar {
    pub process: Process,
    pub site: Site,
}

impl Sidecar {
    #[track_caller]
    pub fn ask(&self, name: &str, record_type: RecordType) -> Message {
        dns::udp(self.site.dns, &dns::query(name, record_type))
    }

    #[track_caller]
    pub fn rcode(&self, name: &str, record_type: RecordType) -> ResponseCode {
        self.ask(name, record_type).metadata.response_code
    }

    /// The name's IPv4 addresses, sorted.
    #[track_caller]
    pub fn addresses(&self, name: &str) -> Vec<String> {
        dns::answers(&self.ask(name, RecordType::A))
    }

    #[track_caller]
    pub fn wait_for_addresses(&self, name: &str, expected: &[&str]) {
        wait_until(&format!("{name} to be {expected:?}"), || self.addresses(name) == expected);
    }

    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        crate::http::metric(self.site.http, name, labels)
    }

    /// Runs a subcommand, such as `["explain", NAME]`, against this server.
    pub fn control(&self, arguments: &[&str]) -> Output {
        self.site.control(CONTROL, arguments)
    }

    /// What a subcommand prints, whatever its exit code.
    pub fn text(&self, arguments: &[&str]) -> String {
        String::from_utf8(self.control(arguments).stdout).expect("text")
    }

    /// What a subcommand prints with `--json`, whatever its exit code.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        let output = self.control(&[arguments, &["--json"]].concat());
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    }
}
