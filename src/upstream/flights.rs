//! Singleflight: concurrent queries with the same question share one upstream query.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::wire::Question;

/// A flight has a channel once it has a follower.
type Channel<T> = Option<watch::Sender<Option<T>>>;

pub(super) struct Flights<T>(Mutex<HashMap<Arc<Question>, Channel<T>>>);

pub(super) enum FlightRole<T> {
    Lead(Lead<T>),
    Follow(Follower<T>),
}

/// Ends its flight when dropped, so that not even a panic leaves the followers waiting.
pub(super) struct Lead<T> {
    flights: Arc<Flights<T>>,
    question: Option<Arc<Question>>,
}

pub(super) struct Follower<T>(watch::Receiver<Option<T>>);

impl<T> Default for Flights<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Flights<T> {
    pub fn join(self: &Arc<Self>, question: &Arc<Question>) -> FlightRole<T> {
        match self.0.lock().entry(question.clone()) {
            Entry::Occupied(mut flight) => FlightRole::Follow(Follower::of(flight.get_mut())),
            Entry::Vacant(slot) => {
                slot.insert(None);
                FlightRole::Lead(Lead { flights: self.clone(), question: Some(question.clone()) })
            }
        }
    }
}

impl<T> Lead<T> {
    /// For a leader that leaves the asking to another task.
    pub fn follow(&self) -> Follower<T> {
        let mut flights = self.flights.0.lock();
        let channel = self.question.as_ref().and_then(|question| flights.get_mut(question));
        Follower::of(channel.expect("a flight lasts as long as its leader"))
    }

    pub fn complete(mut self, result: &T)
    where
        T: Clone,
    {
        if let Some(channel) = self.end() {
            channel.send_replace(Some(result.clone()));
        }
    }

    fn end(&mut self) -> Channel<T> {
        let question = self.question.take()?;
        self.flights.0.lock().remove(&question)?
    }
}

impl<T> Drop for Lead<T> {
    fn drop(&mut self) {
        self.end();
    }
}

impl<T> Follower<T> {
    fn of(channel: &mut Channel<T>) -> Self {
        Self(channel.get_or_insert_with(|| watch::Sender::new(None)).subscribe())
    }
}

impl<T: Clone> Follower<T> {
    /// `None` if the leader was dropped before it had a result.
    pub async fn result(mut self) -> Option<T> {
        self.0.wait_for(Option::is_some).await.ok()?.clone()
    }
}
