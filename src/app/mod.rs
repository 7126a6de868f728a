//! The serving process: start, reload and drain.

mod banner;
mod forward_check;
mod handover;
mod intercept;
mod local_names;
mod ports;
mod signals;

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use handover::Phase;
pub use intercept::{reserve_sockets, without_loop_warnings};
use parking_lot::Mutex;
use ports::Ports;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signals::{Action, Signals};
use tokio::runtime::Builder;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use crate::admin::report::Reloaded;
use crate::admin::{Instance, ReloadRequest, control};
use crate::config::{Config, Context};
use crate::corefile::{Problem, Problems};
use crate::directive::ReloadPoll;
use crate::kernel_cache::{KernelCache, KernelCacheOptions};
use crate::logging;
use crate::metrics::GLOBAL;
use crate::pipeline::{Router, Service};
use crate::server::Environment;
use crate::server::sockets::TransparentSockets;
use crate::source::Pool;
use crate::sys;

/// Longer than a forwarded query can take with the default timeouts.
const DRAIN_LIMIT: Duration = Duration::from_secs(7);
/// Beyond this, more threads would cost memory on large nodes and find nothing to do.
const MAX_RUNTIME_THREADS: usize = 4;
const TRIM_INTERVAL: Duration = Duration::from_secs(5);

pub struct Options {
    /// Absent if the configuration came from flags, which cannot change.
    pub corefile: Option<PathBuf>,
    pub default_port: u16,
    pub control: PathBuf,
    pub pidfile: Option<PathBuf>,
    pub quiet: bool,
    /// The `kube-dns` addresses whose queries we take.
    pub intercepted: Vec<IpAddr>,
    /// Present if any address is intercepted.
    pub transparent_sockets: Option<TransparentSockets>,
    pub(crate) kernel_cache: Option<KernelCacheOptions>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Listen(#[from] Problem),
    #[error("the Corefile cannot be served")]
    Directives(Problems),
    #[error("stopped, to leave the queries to CoreDNS, which answers again")]
    ForwardingFailed,
    #[error("cannot write the pid file {0}: {1}")]
    Pidfile(PathBuf, io::Error),
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

/// As many as the CPU quota and affinity allow.
fn cpu_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Serves until a signal says to stop.
pub fn run(config: Config, options: Options) -> Result<(), StartError> {
    let most_files = getrlimit(Resource::Nofile).maximum;
    // If this is refused, the connection cap adapts to the limit that we have.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files });

    // Two runtimes, so that neither a relist nor a scrape can delay a query, nor a flood of queries a probe.
    let threads = cpu_count().min(MAX_RUNTIME_THREADS);
    let data = Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("dns")
        .enable_all()
        .build()?;
    let control = Builder::new_current_thread().thread_name("control").enable_all().build()?;
    let (reload_sender, reloads) = mpsc::channel(1);
    let instance = Instance::new(Environment::new(data.handle().clone()), reload_sender);
    control.spawn(instance.clone().sample_caches());
    control.spawn(return_free_memory());
    let result = control
        .block_on(Box::pin(async { App::start(config, options, instance, reloads)?.run().await }));
    // Whatever still runs, such as a credential plugin that hangs, must not keep us.
    control.shutdown_background();
    data.shutdown_background();
    result
}

/// Without this, the process would stay as large as its worst flood made it.
async fn return_free_memory() {
    loop {
        sleep(TRIM_INTERVAL).await;
        sys::trim_heap();
    }
}

struct App {
    options: Options,
    config: Config,
    instance: Arc<Instance>,
    pool: Arc<Mutex<Pool>>,
    ports: Ports,
    phase: Phase,
    control: Option<JoinHandle<()>>,
    signals: Signals,
    reloads: mpsc::Receiver<ReloadRequest>,
}

impl App {
    /// Starts the sources and upstreams, and binds nothing yet.
    fn start(
        config: Config,
        mut options: Options,
        instance: Arc<Instance>,
        reloads: mpsc::Receiver<ReloadRequest>,
    ) -> Result<Self, StartError> {
        let signals = Signals::catch()?;
        if let Some(KernelCacheOptions { interfaces, program }) = options.kernel_cache.take() {
            let started = match program {
                Ok(program) => Ok(KernelCache::start(program, interfaces)?),
                Err(cause) => {
                    warn!("the kernel cache is off: {cause}; queries are served without it");
                    Err(cause)
                }
            };
            instance.environment.kernel_cache.get_or_init(|| started);
        }
        let mut pool = Pool::new(local_names::local_names(&instance));
        let service =
            Service::start(&config, &mut pool, &Service::default(), &instance.environment.runtime)
                .map_err(StartError::Directives)?;
        instance.service.store(Arc::new(service));
        Ok(Self {
            ports: Ports::new(options.transparent_sockets.take()),
            phase: Phase::Waiting,
            control: None,
            options,
            config,
            instance,
            pool: Arc::new(Mutex::new(pool)),
            signals,
            reloads,
        })
    }

    async fn run(mut self) -> Result<(), StartError> {
        let result = self.serve().await;
        if let Some(control) = self.control {
            control.abort();
            // Only once the task has ended is its socket file gone.
            let _ = control.await;
        }
        if let Some(path) = &self.options.pidfile {
            // A successor may have written its own.
            if std::fs::read_to_string(path)
                .is_ok_and(|pid| pid.trim() == std::process::id().to_string())
            {
                let _ = std::fs::remove_file(path);
            }
        }
        result
    }

    async fn serve(&mut self) -> Result<(), StartError> {
        if self.config.shares_ports() || !self.options.intercepted.is_empty() {
            // The wait may be long, and `status` says why.
            *self.instance.waiting.lock() = Some("not listening yet".into());
            self.open_control_socket();
        } else {
            self.listen(Phase::Serving)?;
        }
        loop {
            let (instance, intercepted) = (&self.instance, &self.options.intercepted);
            let is_requested = tokio::select! {
                phase = handover::wait(instance, intercepted), if self.phase == Phase::Waiting => {
                    self.listen(phase)?;
                    continue;
                }
                verdict = handover::review(instance, intercepted), if self.phase == Phase::Provisional => {
                    self.finish_review(verdict).await?;
                    continue;
                }
                action = self.signals.next() => match action {
                    Action::Stop => break,
                    Action::Reload => true,
                },
                Some(request) = self.reloads.recv() => {
                    // The command may have been interrupted meanwhile.
                    let _ = request.send(self.reload(true).await);
                    continue;
                }
                () = next_poll(self.config.reload()) => false,
            };
            if let Err(refusal) = self.reload(is_requested).await {
                info!("{refusal}");
            }
        }
        if self.phase != Phase::Waiting {
            self.drain().await;
        }
        Ok(())
    }

    /// A failed review ends the process, because only a new one can make transparent sockets again.
    async fn finish_review(&mut self, verdict: Result<(), Problems>) -> Result<(), StartError> {
        if let Err(problems) = verdict {
            logging::problems(&problems);
            self.drain().await;
            return Err(StartError::ForwardingFailed);
        }
        info!("the kube-dns address answers again, and so do our upstreams");
        self.phase = Phase::Serving;
        Ok(())
    }

    fn open_control_socket(&mut self) {
        let serve = || control::serve(self.options.control.clone(), self.instance.clone());
        self.control.get_or_insert_with(|| tokio::spawn(serve()));
    }

    fn listen(&mut self, phase: Phase) -> Result<(), StartError> {
        self.ports.open(&self.config, &self.instance.service.load(), &self.instance)?;
        self.phase = phase;
        self.instance
            .is_intercepting
            .store(!self.options.intercepted.is_empty(), Ordering::Relaxed);
        *self.instance.waiting.lock() = None;
        if let Some(path) = &self.options.pidfile {
            std::fs::write(path, format!("{}\n", std::process::id()))
                .map_err(|error| StartError::Pidfile(path.clone(), error))?;
        }
        self.open_control_socket();
        self.announce();
        Ok(())
    }

    /// Tells the log, the kernel cache, the loop guards and the address monitor that a configuration is listening.
    fn announce(&self) {
        logging::set_debug(self.config.blocks.iter().any(|block| block.debug));
        let (service, intercepted) = (self.instance.service.load(), &self.options.intercepted);
        self.replay_for(&service.routers);
        service.forwarders().for_each(|forwarder| forwarder.check_for_loops());
        let addresses = service.routers.iter().map(|router| router.address.ip());
        self.instance.addresses.follow(addresses.filter(|ip| !intercepted.contains(ip)));
        if !self.options.quiet {
            service.blocks.iter().for_each(|block| info!("{}", banner::describe(block)));
            intercept::announce(&service, intercepted);
        }
    }

    fn replay_for(&self, routers: &[Arc<Router>]) {
        if let Some(kernel_cache) = self.instance.environment.running_kernel_cache() {
            kernel_cache.serve(routers.to_vec());
        }
    }

    /// A signal or a command (`is_requested`) always reloads. A poll does so only if the Corefile has changed.
    async fn reload(&mut self, is_requested: bool) -> Result<Reloaded, String> {
        let path = self.options.corefile.as_ref().ok_or(
            "nothing to reload: the configuration comes from flags, and its files are watched",
        )?;
        let loaded = Config::from_file(path, &Context::of_process(self.options.default_port));
        let mut problems = without_loop_warnings(loaded.problems, &self.options.intercepted);
        if let Some(config) = loaded.config {
            let changed = config != self.config;
            if !is_requested && !changed {
                *self.instance.rejected_reload.lock() = None;
                return Ok(Reloaded::kept(&problems));
            }
            match self.replace(config).await {
                Ok(()) => {
                    *self.instance.rejected_reload.lock() = None;
                    GLOBAL.reloads.inc();
                    logging::problems(&problems);
                    if self.phase != Phase::Waiting {
                        self.announce();
                    }
                    info!("reloaded the Corefile");
                    return Ok(Reloaded::applied(&problems, changed));
                }
                Err(found) => problems.add_all(found),
            }
        }
        let before = self.instance.rejected_reload.lock().replace(problems.clone());
        // A poll does not say the same again.
        if before.is_none_or(|before| is_requested || before != problems) {
            GLOBAL.failed_reloads.inc();
            logging::problems(&problems);
            error!("the Corefile was not reloaded; the old configuration stays in service");
        }
        Ok(Reloaded::kept(&problems))
    }

    async fn replace(&mut self, config: Config) -> Result<(), Problems> {
        let (pool, instance, wanted) = (self.pool.clone(), self.instance.clone(), config.clone());
        // A large hosts file takes a while, and the probes run on this thread.
        let building = tokio::task::spawn_blocking(move || {
            Service::start(
                &wanted,
                &mut pool.lock(),
                &instance.service.load_full(),
                &instance.environment.runtime,
            )
        });
        let service =
            building.await.map_err(|panic| config.blocks[0].at.error(panic.to_string()))??;
        if self.phase != Phase::Waiting {
            let intercepted = &self.options.intercepted;
            let is_checked = handover::check_reload(&self.instance, &service, intercepted).await?;
            self.ports.open(&config, &service, &self.instance)?;
            if !is_checked {
                self.phase = Phase::Provisional;
            }
        }
        self.instance.service.store(Arc::new(service));
        self.config = config;
        Ok(())
    }

    /// A second signal cuts a step short.
    async fn drain(&mut self) {
        self.instance.is_draining.store(true, Ordering::Relaxed);
        self.reloads.close();
        while self.reloads.try_recv().is_ok() {}
        let lameduck = self.config.lameduck();
        if !lameduck.is_zero() {
            info!("not ready from now on; still serving for the lameduck of {lameduck:?}");
            let _ = timeout(lameduck, self.signals.stop()).await;
        }
        self.replay_for(&[]);
        self.ports.close_dns();
        let in_flight = &self.instance.environment.in_flight;
        in_flight.close();
        tokio::select! {
            () = in_flight.wait() => info!("stopped"),
            _ = timeout(DRAIN_LIMIT, self.signals.stop()) => warn!("stopped with queries still in flight"),
        }
    }
}

async fn next_poll(reload: Option<ReloadPoll>) {
    match reload {
        // The jitter keeps the pods of one ConfigMap from all reloading at once.
        Some(ReloadPoll { interval, jitter }) => {
            sleep(interval - jitter / 2 + jitter.mul_f64(rand::random())).await
        }
        None => std::future::pending().await,
    }
}
