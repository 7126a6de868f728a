//! The serving process: start, reload and drain.

mod ports;
mod signals;

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use ports::Ports;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signals::{Action, Signals};
use tokio::runtime::Builder;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use crate::admin::control::{self, ReloadRequest};
use crate::admin::report::Reloaded;
use crate::app::{Instance, Intercept, Lease, Phase, banner, handover, intercept, local_names};
use crate::config::{Config, Context};
use crate::corefile::{Problem, Problems};
use crate::directive::{Debug, Reload};
use crate::logging;
use crate::metrics::GLOBAL;
use crate::pipeline::Pipeline;
use crate::pods::{Help, Intercepted, LoadedProgram, PodCache};
use crate::server::Environment;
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
    /// The addresses for HTTP ports that name none. If it is empty, they listen on every address.
    pub http_ips: Vec<IpAddr>,
    pub pidfile: Option<PathBuf>,
    pub quiet: bool,
    pub intercept: Intercept,
    pub help: Help,
    /// The transparent cache's program. Absent unless it was asked for. The error is why it is off.
    pub kernel_cache: Option<Result<LoadedProgram, String>>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Listen(#[from] Problem),
    #[error("the Corefile cannot be served")]
    Directives(Problems),
    #[error("{0}")]
    Intercept(String),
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
    // If this is refused, the connection cap adapts to the current limit.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files });

    // Two runtimes, so that neither a relist nor a scrape can delay a query, nor a flood of queries a probe.
    let threads = cpu_count().min(MAX_RUNTIME_THREADS);
    let data = Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("dns")
        .enable_all()
        .build()?;
    let control = Builder::new_current_thread().thread_name("control").enable_all().build()?;
    let instance =
        Instance::new(Environment::new(data.handle().clone()), !options.intercept.is_empty());
    control.spawn(instance.clone().take_samples());
    control.spawn(return_free_memory());
    let result =
        control.block_on(Box::pin(async { Daemon::start(config, options, instance)?.run().await }));
    // Whatever still runs, such as a credential plugin that hangs, must not delay the exit.
    control.shutdown_background();
    data.shutdown_background();
    result
}

/// Returns free heap to the system. Otherwise the process would stay as large as its worst flood made it.
async fn return_free_memory() {
    loop {
        sleep(TRIM_INTERVAL).await;
        sys::trim_heap();
    }
}

/// Whether the daemon has its ports, with the tasks that go with that.
enum Listening {
    No,
    /// The task ends when this server would serve as well as the one that has the queries.
    AfterHandover(JoinHandle<()>),
    /// The ports are open. With `--intercept`, the server holds its own addresses by a lease.
    Yes(Option<Lease>),
}

impl Listening {
    async fn handover_ended(&mut self) {
        match self {
            Self::AfterHandover(task) => _ = task.await,
            Self::No | Self::Yes(_) => std::future::pending().await,
        }
    }
}

struct Daemon {
    options: Options,
    /// The configuration as it is written.
    config: Config,
    /// The configuration with the intercepted Service's addresses filled in.
    bound: Config,
    intercepted: Intercepted,
    instance: Arc<Instance>,
    pool: Arc<Mutex<Pool>>,
    ports: Ports,
    listening: Listening,
    control: JoinHandle<()>,
    signals: Signals,
    reloads: mpsc::Receiver<ReloadRequest>,
}

impl Daemon {
    /// Starts the sources, the upstreams and the control socket, and binds no port yet.
    fn start(
        config: Config,
        mut options: Options,
        instance: Arc<Instance>,
    ) -> Result<Self, StartError> {
        let signals = Signals::catch()?;
        let mut pool = Pool::new(local_names::local_names(&instance));
        let intercepted = options.intercept.watch(&mut pool);
        if let Some(loaded) = options.kernel_cache.take() {
            let started = match loaded {
                Ok(it) => Ok(PodCache::start(
                    it,
                    intercepted.clone(),
                    options.help,
                    &instance.environment,
                )?),
                Err(cause) => {
                    warn!("the kernel cache is off: {cause}; queries go their way without it");
                    Err(cause)
                }
            };
            instance.kernel_cache.get_or_init(|| started);
        }
        let bound = intercept::bind(&config, &intercepted);
        let pipeline =
            Pipeline::start(&bound, &mut pool, &Pipeline::default(), &instance.environment.runtime)
                .map_err(StartError::Directives)?;
        instance.pipeline.store(Arc::new(pipeline));
        let (reload_sender, reloads) = mpsc::channel(1);
        // The control socket opens before the ports, so that a script that has seen an answer, the banner or the pid
        // file can use it.
        let control = control::serve(options.control.clone(), instance.clone(), reload_sender);
        Ok(Self {
            ports: Ports::new(options.http_ips.clone()),
            listening: Listening::No,
            bound,
            intercepted,
            control: tokio::spawn(control),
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
        if let Some(kernel_cache) = self.instance.running_kernel_cache() {
            kernel_cache.detach().await;
        }
        self.control.abort();
        // Only once the task has ended is its socket file gone.
        let _ = self.control.await;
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
        if self.config.shares_ports() || !self.intercepted.is_empty() {
            // The wait may be long, and `status` says why.
            *self.instance.phase.lock() = Phase::Waiting("not listening yet".into());
            self.start_handover();
        } else {
            self.listen()?;
        }
        let mut service_changes = self.intercepted.service.as_ref().map(|it| it.subscribe());
        // The Service may have been read before this subscription.
        service_changes.iter_mut().for_each(|changes| changes.mark_changed());
        loop {
            let is_requested = tokio::select! {
                () = self.listening.handover_ended() => {
                    self.listen()?;
                    continue;
                }
                Some(Ok(())) = OptionFuture::from(service_changes.as_mut().map(|it| it.changed())) => {
                    self.follow_service().await?;
                    continue;
                }
                action = self.signals.next() => match action {
                    Action::Stop => break,
                    Action::Reload => true,
                },
                Some(request) = self.reloads.recv() => {
                    // The `reload` command may have been interrupted meanwhile.
                    let _ = request.send(self.reload(true).await);
                    continue;
                }
                () = next_poll(self.config.reload()) => false,
            };
            if let Err(refusal) = self.reload(is_requested).await {
                info!("{refusal}");
            }
        }
        if self.is_listening() {
            self.drain().await;
        }
        Ok(())
    }

    fn start_handover(&mut self) {
        let http = self.ports.http_addresses(&self.bound);
        let wait = handover::wait(self.instance.clone(), self.intercepted.clone(), http);
        let waiting = Listening::AfterHandover(tokio::spawn(wait));
        if let Listening::AfterHandover(earlier) = std::mem::replace(&mut self.listening, waiting) {
            earlier.abort();
        }
    }

    fn is_listening(&self) -> bool {
        matches!(self.listening, Listening::Yes(_))
    }

    async fn follow_service(&mut self) -> Result<(), StartError> {
        if let Some(mistake) = self.intercepted.mistake() {
            if self.is_listening() {
                self.close().await;
            }
            return Err(StartError::Intercept(mistake));
        }
        let bound = intercept::bind(&self.config, &self.intercepted);
        if bound != self.bound {
            match self.replace(self.config.clone()).await {
                Ok(()) if self.is_listening() => self.announce(),
                Ok(()) => {}
                Err(problems) => logging::problems(&problems),
            }
        } else if self.is_listening() {
            // A block may bind an address that only now is known to be the Service's.
            self.open_ports()?;
        }
        Ok(())
    }

    fn open_ports(&mut self) -> Result<(), Problem> {
        let pipeline = self.instance.pipeline.load();
        self.ports.open(&self.bound, &pipeline, &self.intercepted, &self.instance)
    }

    fn listen(&mut self) -> Result<(), StartError> {
        self.open_ports()?;
        let lease =
            self.instance.intercepts.then(|| Lease::start(&self.instance, &self.intercepted));
        self.listening = Listening::Yes(lease);
        self.announce();
        *self.instance.phase.lock() = Phase::Serving;
        if let Some(path) = &self.options.pidfile {
            std::fs::write(path, format!("{}\n", std::process::id()))
                .map_err(|error| StartError::Pidfile(path.clone(), error))?;
        }
        Ok(())
    }

    /// Tells the log, the transparent cache, the loop guards and the address monitor that a configuration is listening.
    fn announce(&self) {
        logging::set_debug(self.config.blocks.iter().any(|block| block.has::<Debug>()));
        let pipeline = self.instance.pipeline.load_full();
        self.instance.running_kernel_cache().inspect(|it| it.serve(pipeline.clone()));
        pipeline.forwarders().for_each(|forwarder| forwarder.check_for_loops());
        let routers = self.intercepted.with_sockets(&pipeline);
        *self.instance.sockets.lock() = routers.iter().map(|router| router.address).collect();
        self.instance.addresses.follow(routers.iter().map(|router| router.address.ip()));
        if !self.options.quiet {
            pipeline.blocks.iter().for_each(|block| info!("{}", banner::describe(block)));
            intercept::announce(&pipeline, &self.intercepted);
        }
        sys::unmap_used_code();
    }

    /// A signal or a command (`is_requested`) always reloads. A poll does so only if the Corefile has changed.
    async fn reload(&mut self, is_requested: bool) -> Result<Reloaded, String> {
        let path = self.options.corefile.as_ref().ok_or(
            "nothing to reload: the configuration comes from flags, and its files are watched",
        )?;
        let loaded = Config::from_file(path, &Context::of_process(self.options.default_port));
        let loaded = self.options.intercept.review(loaded);
        let mut problems = loaded.problems;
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
                    if self.is_listening() {
                        self.announce();
                    }
                    info!("reloaded the Corefile");
                    return Ok(Reloaded::applied(&problems, changed));
                }
                Err(found) => problems.add_all(found),
            }
        }
        let before = self.instance.rejected_reload.lock().replace(problems.clone());
        // A poll does not log the same problems again.
        if before.is_none_or(|before| is_requested || before != problems) {
            GLOBAL.failed_reloads.inc();
            logging::problems(&problems);
            error!("the Corefile was not reloaded; the old configuration stays in service");
        }
        Ok(Reloaded::kept(&problems))
    }

    async fn replace(&mut self, config: Config) -> Result<(), Problems> {
        let bound = intercept::bind(&config, &self.intercepted);
        let (pool, instance, wanted) = (self.pool.clone(), self.instance.clone(), bound.clone());
        // A large hosts file takes a while, and the probes run on this thread.
        let building = tokio::task::spawn_blocking(move || {
            Pipeline::start(
                &wanted,
                &mut pool.lock(),
                &instance.pipeline.load_full(),
                &instance.environment.runtime,
            )
        });
        let pipeline =
            building.await.map_err(|panic| config.blocks[0].at.error(panic.to_string()))??;
        if self.is_listening() {
            if config != self.config {
                handover::check_reload(&self.instance, &pipeline, &self.intercepted).await?;
            }
            self.ports.open(&bound, &pipeline, &self.intercepted, &self.instance)?;
        }
        self.instance.pipeline.store(Arc::new(pipeline));
        (self.config, self.bound) = (config, bound);
        if !self.is_listening() {
            self.start_handover();
        }
        Ok(())
    }

    /// Serves out the lameduck, and then closes. A second signal cuts the current step short.
    async fn drain(&mut self) {
        *self.instance.phase.lock() = Phase::Draining;
        self.reloads.close();
        while self.reloads.try_recv().is_ok() {}
        let lameduck = self.config.lameduck();
        if !lameduck.is_zero() {
            info!("not ready from now on; still serving for the lameduck of {lameduck:?}");
            let _ = timeout(lameduck, self.signals.stop()).await;
        }
        self.close().await;
    }

    async fn close(&mut self) {
        if let Listening::Yes(Some(lease)) = std::mem::replace(&mut self.listening, Listening::No) {
            lease.give_up().await;
        }
        if let Some(kernel_cache) = self.instance.running_kernel_cache() {
            kernel_cache.stop_taking().await;
        }
        self.ports.close_dns();
        let in_flight = &self.instance.environment.in_flight;
        in_flight.close();
        tokio::select! {
            () = in_flight.wait() => info!("stopped"),
            _ = timeout(DRAIN_LIMIT, self.signals.stop()) => warn!("stopped with queries still in flight"),
        }
    }
}

async fn next_poll(reload: Option<Reload>) {
    match reload {
        // The jitter keeps the pods of one ConfigMap from all reloading at once.
        Some(Reload { interval, jitter }) => {
            sleep(interval - jitter / 2 + jitter.mul_f64(rand::random())).await
        }
        None => std::future::pending().await,
    }
}
