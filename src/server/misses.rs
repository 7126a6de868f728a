//! The queries of one UDP worker that wait for an upstream.
//!
//! Each miss is a task that the worker can poll once itself. That poll sends the upstream query, so the runtime stays
//! asleep until the reply comes. `tokio::spawn` would have to wake the runtime first.

use std::net::UdpSocket;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use async_task::Runnable;
use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Environment, sockets};
use crate::pipeline::Miss;
use crate::sys::{BATCH, Ends};
use crate::upstream::send_together;

/// With more misses than this in one batch, the worker is busy and leaves them all to the runtime.
const MAX_STARTED_BY_WORKER: usize = 2;

pub(super) struct Misses {
    /// The permits that misses hold bound this queue. Sending fails only once the runtime is gone.
    jobs: UnboundedSender<Job>,
    runtime: Handle,
}

enum Job {
    Resume(Runnable),
    Send(Vec<u8>, Ends),
}

impl Misses {
    pub fn start(socket: Arc<UdpSocket>, environment: &Environment) -> Self {
        let (jobs, queue) = unbounded_channel();
        environment.in_flight.spawn_on(run(queue, socket), &environment.runtime);
        Self { jobs, runtime: environment.runtime.clone() }
    }

    pub fn add(&self, misses: &mut Vec<(Miss, Ends)>) {
        let is_busy = misses.len() > MAX_STARTED_BY_WORKER;
        for (miss, ends) in misses.drain(..) {
            let (done, woken) = (self.jobs.clone(), self.jobs.clone());
            let reply = AssertUnwindSafe(miss.resolve()).catch_unwind();
            let (runnable, task) = async_task::spawn(
                reply.map(move |reply| _ = reply.map(|reply| done.send(Job::Send(reply, ends)))),
                move |runnable| _ = woken.send(Job::Resume(runnable)),
            );
            task.detach();
            if is_busy {
                runnable.schedule();
            } else {
                let _context = self.runtime.enter();
                send_together(|| _ = runnable.run());
            }
        }
    }
}

/// Resumes woken misses, and sends their replies in batches. It ends once the worker and its last miss are gone.
async fn run(mut queue: UnboundedReceiver<Job>, socket: Arc<UdpSocket>) {
    let (mut jobs, mut replies) = (Vec::new(), Vec::new());
    while queue.recv_many(&mut jobs, BATCH).await > 0 {
        send_together(|| {
            for job in jobs.drain(..) {
                match job {
                    Job::Resume(runnable) => _ = runnable.run(),
                    Job::Send(reply, ends) => replies.push((reply, ends)),
                }
            }
        });
        sockets::send(&socket, replies.iter().map(|(reply, ends)| (&reply[..], *ends)));
        replies.clear();
    }
}
