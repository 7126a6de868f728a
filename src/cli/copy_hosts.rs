//! `copy-hosts`: gives the server's container the node's hosts file, and nothing else of the node's `/etc`.

use std::path::PathBuf;

use tokio::signal::unix::{SignalKind, signal};

use super::{Error, Output};
use crate::logging;
use crate::source::hosts::HostsCopy;

#[derive(clap::Args)]
pub(super) struct CopyHosts {
    /// Where the node's /etc is mounted
    #[arg(value_name = "FOLDER")]
    etc: PathBuf,

    /// The file to write
    #[arg(value_name = "COPY")]
    copy: PathBuf,

    /// A mount of the node's /etc/hosts alone, which is read if that file is a link out of /etc
    #[arg(long, value_name = "FILE")]
    fallback: Option<PathBuf>,

    /// Keep running, and copy each change
    #[arg(long)]
    watch: bool,
}

impl CopyHosts {
    /// A file that cannot be copied is only logged: a failed container would stop its whole pod, even CoreDNS's.
    pub fn run(self) -> Result<Output, Error> {
        logging::start(logging::Format::Text);
        let copy = HostsCopy::new(self.etc, self.fallback, self.copy);
        if self.watch {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
            let _context = runtime.enter();
            // A container's first process ignores a signal that it does not catch.
            let mut terminate = signal(SignalKind::terminate())?;
            let _watch = copy.watch()?;
            runtime.block_on(terminate.recv());
        } else {
            copy.once();
        }
        logging::flush();
        Ok(String::new().into())
    }
}
