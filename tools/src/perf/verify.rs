//! `--verify`: fills a round's messages before the clock starts, and checks them after it stops.

use super::memory::{Layout, Memory, mark};
use super::options::{Operation, Options, WORD};
use crate::link::Role;
use crate::pattern::generate;
use anyhow::{Result, bail, ensure};
use std::ops::Range;

pub struct Verifier<'a> {
    pub options: &'a Options,
    pub role: Role,
    pub layout: Layout,
    pub size: usize,
    /// This end's, and the peer's.
    pub seeds: [u64; 2],
}

impl Verifier<'_> {
    pub fn prepare(&self, memory: &Memory, messages: Range<u64>) -> Result<()> {
        let size = self.size;
        let (mut bytes, zeros) = (vec![0; size], vec![0; size]);
        for (lane, message, start) in self.places(messages) {
            memory.inbox.write(start, &zeros)?;
            if self.options.operation != Operation::Atomic {
                self.contents(self.seeds[0], lane, message, &mut bytes);
                memory.outbox.write(start, &bytes)?;
            } else if message == 0 {
                memory.outbox.store(start, self.seeds[0])?;
            }
        }
        Ok(())
    }

    pub fn check(&self, memory: &Memory, messages: Range<u64>) -> Result<()> {
        let size = self.size;
        let (posts, is_target) = (self.options.posts(self.role), self.options.is_target(self.role));
        if self.options.operation == Operation::Atomic && is_target {
            for (lane, _, word) in self.places(0..1) {
                let (added, count) =
                    (memory.outbox.load(word)?.wrapping_sub(self.seeds[0]), messages.end);
                ensure!(
                    added == count,
                    "invalid data on queue pair {lane}: {count} atomics added {added}"
                );
            }
        }
        if !(if self.options.pushes() { is_target } else { posts }) {
            return Ok(());
        }
        let (mut expected, mut found) = (vec![0; size], vec![0; size]);
        for (lane, message, start) in self.places(messages) {
            self.contents(self.seeds[1], lane, message, &mut expected);
            memory.inbox.read(start, &mut found)?;
            if found != expected {
                let at = found.iter().zip(&expected).take_while(|(a, b)| a == b).count();
                bail!(
                    "invalid data in message {message} of queue pair {lane}: \
                     byte {at} of {size} is {:#04x}, not {:#04x}",
                    found[at],
                    expected[at]
                );
            }
        }
        Ok(())
    }

    /// Each message's lane, number and offset.
    fn places(&self, messages: Range<u64>) -> impl Iterator<Item = (u32, u64, usize)> {
        let layout = self.layout;
        (0..self.options.qps).flat_map(move |lane| {
            let place = move |message| Some((lane, message, layout.place(lane, message)?));
            messages.clone().filter_map(place)
        })
    }

    /// What a message from the end with this seed holds, or what an atomic fetches from it.
    fn contents(&self, seed: u64, lane: u32, message: u64, bytes: &mut [u8]) {
        let number = seed.wrapping_add(message);
        if self.options.operation == Operation::Atomic {
            return bytes[..WORD].copy_from_slice(&number.to_ne_bytes());
        }
        generate(number ^ u64::from(lane) << 48, bytes);
        if self.options.has_marks() {
            bytes[bytes.len() - 1] = mark(message);
        }
    }
}
