//! A scripted upstream, in place of the sockets to one.

use std::io::ErrorKind;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::timeout_at;

use super::*;
use crate::upstream::transport::{Link, Request};
use crate::wire::{Answer, ReplyError};

#[derive(Debug, Clone)]
pub struct Asked {
    /// The first label, which is empty for the health check.
    pub label: String,
    pub has_edns: bool,
    pub asks_ad: bool,
    pub is_tcp: bool,
    /// How many messages with this label came before.
    pub repeats: usize,
    /// Milliseconds since the peer was made.
    pub at: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    /// After this many milliseconds.
    Answer(u64),
    Reply(Rcode),
    ReplyAfter(u64, Rcode),
    /// With 3,000 bytes.
    AnswerAtLength,
    RejectEdns,
    Truncate,
    Garble,
    Ignore,
    HangUp,
    /// Its port is closed.
    Refuse,
}

pub struct Peer {
    script: Box<dyn Fn(&Asked) -> Action + Send + Sync>,
    made: Instant,
    log: Mutex<foldhash::HashMap<String, Vec<Asked>>>,
}

impl Peer {
    pub fn start(script: impl Fn(&Asked) -> Action + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { script: Box::new(script), made: Instant::now(), log: Mutex::default() })
    }

    pub fn always(action: Action) -> Arc<Self> {
        Self::start(move |_| action)
    }

    pub fn asked_for(&self, label: &str) -> Vec<Asked> {
        self.log.lock().get(label).cloned().unwrap_or_default()
    }

    pub fn all_asked(&self) -> Vec<Asked> {
        self.log.lock().values().flatten().cloned().collect()
    }

    fn choose(&self, request: Request<'_>) -> Action {
        let label = request.question.name.view().labels().next().unwrap_or_default();
        let (label, mut log) = (String::from_utf8_lossy(label).into_owned(), self.log.lock());
        let earlier = log.entry(label.clone()).or_default();
        let asked = Asked {
            label,
            has_edns: request.form.edns_size.is_some(),
            asks_ad: request.form.asks_ad,
            is_tcp: request.protocol == Protocol::Tcp,
            repeats: earlier.len(),
            at: self.made.elapsed().as_millis() as u64,
        };
        earlier.push(asked.clone());
        (self.script)(&asked)
    }
}

impl Link for Arc<Peer> {
    fn send<'a>(&'a self, request: Request<'a>, deadline: Instant) -> BoxFuture<'a, AttemptResult> {
        let reply = timeout_at(deadline, perform(self.choose(request)));
        Box::pin(async { reply.await.unwrap_or(Err(AttemptError::Timeout)) })
    }
}

async fn perform(action: Action) -> AttemptResult {
    let empty = Answer::empty(Rcode::NOERROR);
    let answer = match action {
        Action::Answer(delay) => {
            pause(delay).await;
            empty
        }
        Reply(code) => Answer::empty(code),
        ReplyAfter(delay, code) => {
            pause(delay).await;
            Answer::empty(code)
        }
        AnswerAtLength => Answer { records: &[0; 3000], ..empty },
        Truncate => Answer { flags: Flags::TC, ..empty },
        RejectEdns => return Err(ReplyError::NoEdns(Rcode::FORMERR).into()),
        Garble => return Err(ReplyError::Malformed.into()),
        Ignore => std::future::pending().await,
        HangUp => return Err(AttemptError::Closed),
        Refuse => return Err(std::io::Error::from(ErrorKind::ConnectionRefused).into()),
    };
    Ok(StoredAnswer::new(answer))
}
