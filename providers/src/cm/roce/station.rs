//! Joins an exchange to its port's queue pair 1, to the clock and to the channels.

use super::exchange::{Exchange, Output};
use super::message::Message;
use crate::cm::Key;
use crate::cm::inbox::Inbox;
use crate::roce::protocol::{Mad, Route};
use crate::roce::{Manager, Port};
use crate::soft::lock;
use std::any::Any;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub(super) struct State {
    pub(super) exchange: Exchange,
    /// Where each id's events go.
    pub(super) inboxes: BTreeMap<Key, Arc<Inbox>>,
}

impl State {
    /// It takes the id's unread requests with it.
    pub(super) fn destroy(&mut self, key: Key) {
        self.exchange.destroy(key);
        let inbox = self.inboxes.remove(&key).expect("every id has one");
        let unread = inbox.take_all_of(key).into_iter().filter_map(|event| event.request);
        unread.for_each(|request| self.destroy(request));
    }

    pub(super) fn migrate(&mut self, key: Key, new: &Arc<Inbox>) {
        let old = self.inboxes.insert(key, new.clone()).expect("every id has one");
        for event in old.take_all_of(key) {
            event.request.inspect(|request| self.migrate(*request, new));
            new.post(event);
        }
    }
}

/// It belongs to its port, so it still answers for ids that have gone.
struct Station {
    state: Mutex<State>,
    epoch: Instant,
}

impl Station {
    /// Runs `step`, does what it leaves to do, and also gives the next deadline.
    fn act<T>(
        &self,
        send: &dyn Fn(&Route, &Mad),
        step: impl FnOnce(&mut State) -> T,
    ) -> (T, Option<Instant>) {
        let state = &mut *lock(&self.state);
        state.exchange.now = self.epoch.elapsed();
        let outcome = step(state);
        for output in state.exchange.outputs.drain(..) {
            match output {
                Output::Send(peer, message) => send(&Route::to(peer), &message.to_mad()),
                Output::Report(event) => {
                    let inbox = state.inboxes[&event.key].clone();
                    state.inboxes.extend(event.request.map(|request| (request, inbox.clone())));
                    inbox.post(event);
                }
            }
        }
        (outcome, state.exchange.deadline().map(|deadline| self.epoch + deadline))
    }
}

impl Manager for Station {
    fn serve(&self, mad: Option<(IpAddr, Mad)>, send: &dyn Fn(&Route, &Mad)) -> Option<Instant> {
        let message = mad.and_then(|(source, mad)| Some((source, Message::parse(&mad)?)));
        let step = |State { exchange, .. }: &mut State| {
            message.inspect(|(source, message)| exchange.receive(*source, message));
            exchange.expire();
        };
        self.act(send, step).1
    }
}

/// An open port, and its station.
#[derive(Clone)]
pub(super) struct Site {
    pub(super) port: Arc<Port>,
    station: Arc<Station>,
}

impl Site {
    pub(super) fn new(port: Arc<Port>, guid: u64) -> Self {
        let manager: Arc<dyn Any + Send + Sync> = port.manager(|| {
            let exchange = Exchange::new(port.address(), guid, crate::os::random);
            let state = Mutex::new(State { exchange, inboxes: BTreeMap::new() });
            Arc::new(Station { state, epoch: Instant::now() })
        });
        Self { port, station: manager.downcast().expect("there is no other manager") }
    }

    pub(super) fn act<T>(&self, step: impl FnOnce(&mut State) -> T) -> T {
        let (outcome, deadline) =
            self.station.act(&|route, mad| self.port.send_mad(route, mad), step);
        deadline.inspect(|deadline| self.port.serve_by(*deadline));
        outcome
    }
}
