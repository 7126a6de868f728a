//! A process in a pod that looks names up with a real resolver library.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::IpAddr;
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use testbed::node::pod::Pod;
use testbed::process::{command, run};
use testbed::scratch::Scratch;

use super::mix::Name;
use crate::cluster::KUBE_DNS;

#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    Glibc,
    GlibcWithEdns,
    Musl,
    Go,
}

impl Library {
    fn program(self) -> &'static str {
        match self {
            Self::Glibc | Self::GlibcWithEdns => "glibc",
            Self::Musl => "musl",
            Self::Go => "go",
        }
    }
}

/// The clients, compiled.
pub struct Programs(Scratch);

impl Programs {
    pub fn build(libraries: &[Library]) -> Self {
        let files = Scratch::default();
        files.write("c/lookup.c", include_str!("clients/lookup.c"));
        files.write("lookup.go", include_str!("clients/lookup.go"));
        for library in libraries {
            let (compiler, options, source) = match library {
                Library::Glibc | Library::GlibcWithEdns => ("cc", "-O2", "c/lookup.c"),
                Library::Musl => ("musl-gcc", "-static", "c/lookup.c"),
                Library::Go => ("go", "build", "lookup.go"),
            };
            let mut build = command(compiler);
            build.args([options, "-o", library.program(), source]).env("CGO_ENABLED", "0");
            run(build.current_dir(files.root()));
        }
        Self(files)
    }

    /// With the resolv.conf that the kubelet writes for a pod in `namespace`.
    pub fn start(&self, library: Library, pod: &Pod, namespace: &str) -> Client {
        let (files, edns) = (Scratch::default(), library == Library::GlibcWithEdns);
        let settings = format!(
            "search {namespace}.svc.cluster.local svc.cluster.local cluster.local\nnameserver {KUBE_DNS}\noptions ndots:5{}\n",
            if edns { " edns0" } else { "" }
        );
        let mut start = pod.command("unshare");
        start.args(["--mount", "sh", "-c", r#"mount --bind "$0" /etc/resolv.conf && exec "$1""#]);
        start.arg(files.write("resolv.conf", settings)).arg(self.0.path(library.program()));
        let spawned = start.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = spawned.expect("start a client");
        let output = BufReader::new(process.stdout.take().expect("a pipe"));
        Client { library, process, output, _files: files }
    }
}

pub struct Client {
    library: Library,
    process: Child,
    output: BufReader<ChildStdout>,
    _files: Scratch,
}

pub struct Lookup {
    /// As the client timed it.
    pub time: Duration,
    pub is_right: bool,
}

impl Client {
    pub fn look_up(&mut self, name: &Name) -> Lookup {
        let (input, mut line) = (self.process.stdin.as_mut().expect("a pipe"), String::new());
        input.write_all(format!("{}\n", name.text).as_bytes()).expect("write to a client");
        self.output.read_line(&mut line).expect("read from a client");
        let mut words = line.split_whitespace();
        let nanoseconds = words.next().and_then(|it| it.parse().ok()).expect("a client's time");
        let found: BTreeSet<IpAddr> = words.flat_map(str::parse).collect();
        // Before 1.2.4, musl takes what fits in 512 bytes, and does not ask again over TCP.
        let may_be_cut = self.library == Library::Musl && found.len() > 20;
        let is_right = found == name.addresses || may_be_cut && found.is_subset(&name.addresses);
        if !is_right {
            eprintln!("    {} got {found:?} for {}", self.library.program(), name.text);
        }
        Lookup { time: Duration::from_nanos(nanoseconds), is_right }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        let _ = self.process.wait();
    }
}
