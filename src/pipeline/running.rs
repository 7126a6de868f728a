//! Starts the server blocks of a configuration, and gives each address its router.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::Router;
use crate::cache::Cache;
use crate::chain::{Chain, MissCounts, Route, Routes};
use crate::cluster::ChangeWatch;
use crate::config::Config;
use crate::corefile::{Located, Problems};
use crate::directive::{self, BlockSettings, Engines, Predecessor, Prometheus, Startup};
use crate::metrics::RouteLabels;
use crate::shortcut::Shortcut;
use crate::source::{Binding, Feed, Pool, ZoneFile};
use crate::upstream::Forwarder;
use crate::wire::Name;

/// One configuration, running.
#[derive(Default)]
pub struct Pipeline {
    pub blocks: Vec<Block>,
    /// In the order of their addresses.
    pub routers: Vec<Arc<Router>>,
}

/// A server block, running.
pub struct Block {
    pub config: BlockSettings,
    pub engines: Engines,
    /// Each with the address that it is served on.
    pub routes: Vec<(SocketAddr, Arc<Route>)>,
}

impl Pipeline {
    /// Binds nothing, and leaves `previous` as it is, so that a reload which fails has changed nothing.
    /// The caches and upstreams of `previous` are kept where they still fit.
    pub fn start(
        config: &Config,
        pool: &mut Pool,
        previous: &Self,
        runtime: &Handle,
    ) -> Result<Self, Problems> {
        let mut users = BTreeMap::<_, Vec<_>>::new();
        for (index, block) in config.blocks.iter().enumerate() {
            block.all_addresses().for_each(|it| users.entry(it.value).or_default().push(index));
        }
        let addresses: Vec<_> = users.keys().copied().collect();
        let (mut blocks, mut problems) = (Vec::new(), Problems::default());
        for block in &config.blocks {
            match Block::start(block, previous.predecessor(block), &addresses, pool, runtime) {
                Ok(block) => blocks.push(block),
                Err(found) => problems.add_all(found),
            }
        }
        if problems.has_errors() {
            return Err(problems);
        }
        let routers = users.into_iter().map(|(address, mut indexes)| {
            indexes.dedup();
            router(address, &indexes.iter().map(|index| &blocks[*index]).collect::<Vec<_>>())
        });
        Ok(Self { routers: routers.map(Arc::new).collect(), blocks })
    }

    fn predecessor(&self, new: &BlockSettings) -> Option<Predecessor<'_>> {
        let keys: HashSet<_> = new.keys.iter().collect();
        let shares_a_key = |old: &&Block| old.config.keys.iter().any(|key| keys.contains(key));
        let mut candidates = self.blocks.iter().filter(shares_a_key);
        let old = candidates.clone().find(|old| old.config.addresses_match(new));
        let old = old.or_else(|| candidates.next())?;
        Some(Predecessor { settings: &old.config, engines: &old.engines })
    }

    pub fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.blocks.iter().flat_map(Block::bindings)
    }

    /// All feeds, each listed once even if several blocks use it.
    pub fn feeds(&self) -> Vec<&Arc<Feed>> {
        let mut feeds: Vec<&Arc<Feed>> = Vec::new();
        for feed in self.bindings().map(Binding::feed).chain(self.zone_files().map(|it| &it.feed)) {
            if !feeds.iter().any(|known| Arc::ptr_eq(known, feed)) {
                feeds.push(feed);
            }
        }
        feeds
    }

    pub fn caches(&self) -> impl Iterator<Item = &Arc<Cache>> {
        self.blocks.iter().filter_map(|block| block.engines.cache.as_ref())
    }

    /// One block's watch to report for all blocks, preferring one that is in trouble.
    pub fn service_watch(&self) -> Option<&Arc<ChangeWatch>> {
        let watches = self.blocks.iter().filter_map(|block| block.engines.service_watch.as_ref());
        watches.max_by_key(|watch| watch.trouble().is_some())
    }

    /// One block's shortcut to report for all blocks, preferring one that is off.
    pub fn search_shortcut(&self) -> Option<&Arc<Shortcut>> {
        let shortcuts = self.blocks.iter().filter_map(|it| it.engines.search_shortcut.as_ref());
        shortcuts.min_by_key(|shortcut| shortcut.is_on())
    }

    pub fn zone_files(&self) -> impl Iterator<Item = &Arc<ZoneFile>> {
        self.blocks.iter().flat_map(|block| &block.engines.zone_files)
    }

    pub fn forwarders(&self) -> impl Iterator<Item = &Arc<Forwarder>> {
        self.blocks.iter().flat_map(Block::forwarders)
    }
}

impl Block {
    fn start(
        config: &BlockSettings,
        predecessor: Option<Predecessor<'_>>,
        own_addresses: &[SocketAddr],
        pool: &mut Pool,
        runtime: &Handle,
    ) -> Result<Self, Problems> {
        let mut places = Vec::new();
        for key in &config.keys {
            places.extend(config.addresses(key).iter().map(|address| (address.value, &key.zone)));
        }
        let labels: Vec<_> =
            places.iter().map(|(at, zone)| labels(*at, zone.view().fqdn())).collect();
        let counted = if config.has::<Prometheus>() { &labels[..] } else { &[] };
        let startup = Startup::new(config, counted, predecessor, own_addresses, pool, runtime);
        let (chain, engines) = directive::start_all(startup)?;
        let chain = Arc::new(chain);
        let routes =
            places.into_iter().zip(labels).enumerate().map(|(index, ((at, zone), labels))| {
                (
                    at,
                    Arc::new(Route {
                        zone: zone.clone(),
                        port: at.port(),
                        labels,
                        index,
                        chain: chain.clone(),
                        misses: MissCounts::default(),
                    }),
                )
            });
        Ok(Self { config: config.clone(), engines, routes: routes.collect() })
    }

    pub fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.engines.sources.iter().flat_map(|sources| sources.bindings())
    }

    pub fn forwarders(&self) -> impl Iterator<Item = &Arc<Forwarder>> {
        self.located_forwarders().map(|it| &it.value)
    }

    pub fn located_forwarders(&self) -> impl Iterator<Item = &Located<Arc<Forwarder>>> {
        self.engines.resolver.iter().flat_map(|it| &it.forwarders)
    }
}

fn labels(address: SocketAddr, zone: String) -> RouteLabels {
    let server = match address.ip().is_unspecified() {
        true => format!("dns://:{}", address.port()),
        false => format!("dns://{address}"),
    };
    RouteLabels { server, zone }
}

/// `blocks` are those that listen on `address`.
fn router(address: SocketAddr, blocks: &[&Block]) -> Router {
    let routes = blocks.iter().flat_map(|block| &block.routes).filter(|(at, _)| *at == address);
    let routes = Routes::new(routes.map(|(_, route)| route.clone()).collect());
    let labels = labels(address, "dropped".into());
    let is_counted = blocks.iter().any(|block| block.config.has::<Prometheus>());
    let chain = Arc::new(Chain {
        title: String::new(),
        stages: Vec::new(),
        observers: Vec::from_iter(is_counted.then(|| directive::unrouted_observer(&labels))),
        errors: Arc::new(|_, _, _| {}),
        bufsize: None,
        serves_other_classes: false,
    });
    let forwards = blocks.iter().any(|block| !block.config.forwards.is_empty());
    Router::new(
        address,
        routes,
        Route {
            zone: Name::root(),
            port: address.port(),
            labels,
            index: 0,
            chain,
            misses: MissCounts::default(),
        },
        forwards,
    )
}
