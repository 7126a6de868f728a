//! Keeps the program on the pods' interfaces that match, as they come and go.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use aya::programs::tc::SchedClassifierLink;
use futures_util::TryStreamExt;
use glob::Pattern;
use parking_lot::Mutex;
use rtnetlink::Handle;
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
use tracing::{debug, warn};

use super::program::{self, Program};
use crate::node::netlink::{self, Changes};

/// Interfaces' names by their index.
type Names = BTreeMap<u32, String>;

#[derive(Default, Clone)]
pub struct Attached {
    pub names: Vec<String>,
    /// Why an interface is left out.
    pub trouble: Option<String>,
}

pub struct Interfaces {
    patterns: Vec<Pattern>,
    program: Program,
    links: BTreeMap<u32, SchedClassifierLink>,
    attached: Arc<Mutex<Attached>>,
    has_warned: bool,
}

impl Interfaces {
    pub fn new(patterns: Vec<Pattern>, program: Program, attached: Arc<Mutex<Attached>>) -> Self {
        Self { patterns, program, links: BTreeMap::new(), attached, has_warned: false }
    }

    pub async fn follow(self) {
        let attached = self.attached.clone();
        if let Err(cause) = self.try_follow().await {
            let trouble = format!("cannot follow the interfaces: {cause}");
            warn!("the kernel cache is off: {trouble}");
            *attached.lock() = Attached { names: Vec::new(), trouble: Some(trouble) };
        }
    }

    async fn try_follow(mut self) -> io::Result<()> {
        let (changes, handle) = (Changes::subscribe(libc::RTMGRP_LINK)?, netlink::connect()?);
        loop {
            let mut wanted = pod_interfaces(&handle).await?;
            wanted.retain(|_, name| self.patterns.iter().any(|pattern| pattern.matches(name)));
            // Each attachment waits for the kernel's other CPUs, and the probes run on this thread.
            let attaching = tokio::task::spawn_blocking(move || {
                self.attach_to(wanted);
                self
            });
            self = attaching.await?;
            changes.next().await?;
        }
    }

    fn attach_to(&mut self, mut wanted: Names) {
        self.links.retain(|index, _| wanted.contains_key(index));
        let mut trouble = None;
        for (index, name) in &wanted {
            if self.links.contains_key(index) {
                continue;
            }
            let result = self.program.attach(name);
            // A pod that has gone since the listing is no trouble, and its name may be another's now.
            if netlink::find_link(name).ok() != Some(*index) {
                continue;
            }
            match result {
                Ok(link) => {
                    debug!("the kernel cache is on {name}");
                    self.links.insert(*index, link);
                }
                Err(error) => {
                    let cause = program::cause(&error);
                    trouble =
                        Some(format!("cannot attach to {name}, which needs Linux 6.6: {cause}"));
                }
            }
        }
        if let Some(trouble) = trouble.as_ref().filter(|_| !self.has_warned) {
            warn!("the kernel cache {trouble}; queries are served without it");
            self.has_warned = true;
        }
        wanted.retain(|index, _| self.links.contains_key(index));
        *self.attached.lock() = Attached { names: wanted.into_values().collect(), trouble };
    }
}

async fn pod_interfaces(handle: &Handle) -> io::Result<Names> {
    let links = handle.link().get().execute().map_err(netlink::to_io);
    links.try_filter_map(|link| std::future::ready(Ok(pod_interface(link)))).try_collect().await
}

/// A veth whose other end is in another namespace. The program can send a reply nowhere else.
fn pod_interface(link: LinkMessage) -> Option<(u32, String)> {
    let (mut name, mut is_veth, mut leaves_namespace) = (None, false, false);
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(text) => name = Some(text),
            LinkAttribute::LinkInfo(info) => {
                is_veth = info.contains(&LinkInfo::Kind(InfoKind::Veth))
            }
            LinkAttribute::LinkNetNsId(_) => leaves_namespace = true,
            _ => {}
        }
    }
    Some((link.header.index, name.filter(|_| is_veth && leaves_namespace)?))
}
