//! Lets all who have one question at one time share one upstream query.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::wire::Question;

pub(super) struct Flights<T>(Mutex<HashMap<Arc<Question>, Vec<oneshot::Sender<T>>>>);

pub(super) enum Role<'a, T> {
    Lead(Lead<'a, T>),
    /// The channel closes if the leader gets no answer.
    Follow(oneshot::Receiver<T>),
}

/// Ends its flight when dropped, so that not even a panic leaves the followers waiting.
pub(super) struct Lead<'a, T> {
    flights: &'a Flights<T>,
    question: Option<&'a Question>,
}

impl<T> Default for Flights<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Flights<T> {
    pub fn join<'a>(&'a self, question: &'a Arc<Question>) -> Role<'a, T> {
        match self.0.lock().entry(question.clone()) {
            Entry::Occupied(mut followers) => {
                let (sender, receiver) = oneshot::channel();
                followers.get_mut().push(sender);
                Role::Follow(receiver)
            }
            Entry::Vacant(slot) => {
                slot.insert(Vec::new());
                Role::Lead(Lead { flights: self, question: Some(question) })
            }
        }
    }
}

impl<T> Lead<'_, T> {
    pub fn complete(mut self, answer: &T)
    where
        T: Clone,
    {
        self.end().into_iter().for_each(|follower| drop(follower.send(answer.clone())));
    }

    fn end(&mut self) -> Vec<oneshot::Sender<T>> {
        self.question
            .take()
            .and_then(|question| self.flights.0.lock().remove(question))
            .unwrap_or_default()
    }
}

impl<T> Drop for Lead<'_, T> {
    fn drop(&mut self) {
        self.end();
    }
}
