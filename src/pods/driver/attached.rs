//! Follows the pods that the attaching process tells of.

use std::os::fd::OwnedFd;

use super::state::PodDriver;
use crate::pod_names;
use crate::pods::attach::Message;
use crate::pods::core::Event;
use crate::pods::kernel::Time;
use crate::pods::kernel::layout::PodSerial;

impl PodDriver {
    pub(super) fn hear_attacher(&mut self, message: Message, socket: Option<OwnedFd>) {
        match (message, socket) {
            (Message::Attached { pod, interfaces }, Some(socket)) => {
                if self.interfaces.insert(pod, interfaces).is_none() {
                    let missed_replies = self.kernel.add_pod(pod, socket);
                    self.on(Event::PodAdded { pod, missed_replies });
                    self.note_namespace(pod);
                }
            }
            (Message::Identified { pod, identity }, _) => {
                self.forget_identity(pod);
                pod_names::add(&identity.pod, &identity.addresses);
                self.identities.insert(pod, identity);
                if self.interfaces.contains_key(&pod) {
                    self.note_namespace(pod);
                }
            }
            (Message::Detached { pod }, _) => {
                self.take_program_s_counts(pod);
                self.interfaces.remove(&pod);
                self.forget_identity(pod);
                self.usage.remove_pod(pod, Time::now());
                self.resolvers.remove_pod(pod);
                self.on(Event::PodRemoved(pod));
                let socket = self.kernel.remove_pod(pod);
                // Closing a packet socket takes milliseconds.
                tokio::task::spawn_blocking(move || drop(socket));
            }
            (Message::Scanned(scan), _) => {
                self.figures.scan = Some(scan);
                self.publish();
            }
            (Message::Loaded { .. } | Message::Failed { .. } | Message::Attached { .. }, _) => {}
        }
    }

    fn note_namespace(&mut self, pod: PodSerial) {
        let namespace = self.identities.get(&pod).map(|it| it.pod.namespace.clone());
        self.usage.add_pod(pod, namespace.as_deref(), Time::now());
        if let Some(namespace) = namespace {
            self.on(Event::PodIdentified { pod, namespace });
        }
    }

    fn forget_identity(&mut self, pod: PodSerial) {
        self.identities.remove(&pod).inspect(|it| pod_names::remove(&it.pod, &it.addresses));
    }
}
