//! The thread that hands each event to the listener or the connection that it is for.

use crate::context::WeakContext;
use crate::lock;
use crate::raw::cm::{Event, EventChannel, Id, Key};
use crate::{Context, Device, Error, Result};
use rdma_verbs_providers::process::{PerProcess, Process};
use rdma_verbs_providers::soft::spawn_unsignalled;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

/// Takes an id's events, on the service's thread. It must not wait for a peer.
pub(super) trait Recipient: Send + Sync {
    fn deliver(&self, event: Event);
    /// The kernel will report nothing more.
    fn lose_kernel(&self, cause: &Error);
}

pub(super) struct Service {
    pub(super) owner: Process,
    channel: EventChannel,
    recipients: Mutex<BTreeMap<Key, Arc<dyn Recipient>>>,
    /// Weak, as an open context keeps its device from being removed.
    contexts: Mutex<Vec<WeakContext>>,
}

impl Service {
    /// This process's service. It starts on first use, and never ends.
    pub(super) fn get(verb: &'static str) -> Result<Arc<Self>> {
        static SERVICE: PerProcess<Mutex<Option<Arc<Service>>>> = PerProcess::new();
        Process::prepare(verb)?;
        let mut started = lock(SERVICE.get());
        if let Some(service) = &*started {
            return Ok(service.clone());
        }
        let (recipients, contexts) = Default::default();
        let channel = EventChannel::new()?;
        let service = Arc::new(Self { owner: Process::current(), channel, recipients, contexts });
        let served = service.clone();
        spawn(verb, "rdma-verbs-cm", move || served.run())?;
        Ok(started.insert(service).clone())
    }

    pub(super) fn create_id(&self) -> Id {
        self.channel.create_id()
    }

    pub(super) fn enrol(&self, key: Key, recipient: Arc<dyn Recipient>) {
        lock(&self.recipients).insert(key, recipient);
    }

    pub(super) fn withdraw(&self, key: Key) {
        let _dropped_outside_the_lock = lock(&self.recipients).remove(&key);
    }

    /// The context that all routes and requests on a device share.
    pub(super) fn context(&self, device: &Device) -> Result<Context> {
        let mut contexts = lock(&self.contexts);
        let open: Vec<_> = contexts.iter().filter_map(WeakContext::upgrade).collect();
        if let Some(context) = open.iter().find(|open| is_same_device(open.device(), device)) {
            return Ok(context.clone());
        }
        let context = device.open()?;
        *contexts = open.iter().chain([&context]).map(Context::downgrade).collect();
        Ok(context)
    }

    fn run(&self) {
        loop {
            match self.channel.wait_event(None) {
                Ok(None) => {}
                Ok(Some(event)) => {
                    let recipient = lock(&self.recipients).get(&event.key).cloned();
                    if let Some(recipient) = recipient {
                        recipient.deliver(event);
                    }
                }
                Err(cause) => {
                    let recipients: Vec<_> = lock(&self.recipients).values().cloned().collect();
                    recipients.iter().for_each(|recipient| recipient.lose_kernel(&cause));
                }
            }
        }
    }
}

pub(super) fn is_same_device(a: &Device, b: &Device) -> bool {
    (a.name(), a.guid()) == (b.name(), b.guid())
}

/// Starts a thread that the program's signals never go to.
pub(super) fn spawn(
    verb: &'static str,
    name: &str,
    run: impl FnOnce() + Send + 'static,
) -> Result<()> {
    spawn_unsignalled(name, run).map(drop).map_err(|cause| Error::os(verb, cause))
}
