//! `sidecar-dns flush`.

use clap::Args;

use super::pods::OnePod;
use super::remote::Subtree;
use super::{Error, Output};
use crate::admin::report::{Flushed, Request};

#[derive(Args)]
pub(super) struct Flush {
    #[command(flatten)]
    subtree: Subtree,
    #[command(flatten)]
    pod: OnePod,
}

impl Flush {
    pub fn run(self) -> Result<Output, Error> {
        let Subtree { name, server } = self.subtree;
        let pod = self.pod.find()?.map(|it| it.identity);
        let reply: Flushed = server.ask(&Request::Flush { zone: name, pod })?;
        server.render(&reply, |it| format!("cache entries removed: {}\n", it.flushed))
    }
}
