//! Prints the store's calls and the history of a run, for finding out why a seed fails.

use std::fmt;

use super::history::{History, When};
use super::origin::id_of_body;
use super::shards::Message;
use crate::store::{Announcement, Call, Entry, Reply};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trace {
    Off,
    On,
}

impl Trace {
    pub(super) fn note(self, text: fmt::Arguments<'_>) {
        if self == Self::On {
            println!("{text}");
        }
    }

    pub(super) fn call(self, now: When, process: usize, call: &Call, reply: &Reply) {
        if self == Self::On {
            println!("{now:?} p{process} {}", short(&describe(call, reply)));
        }
    }

    pub(super) fn message(self, now: When, process: usize, message: &Message) {
        if self == Self::On
            && let Some(announcement) = Announcement::from_message(&message.payload)
        {
            println!("{now:?} p{process} hears {}", short(&format!("{announcement:?}")));
        }
    }

    pub(super) fn history(self, history: &History) {
        self.each(&history.versions);
        self.each(&history.requests);
        self.each(&history.writes);
        self.each(&history.catch_ups);
        self.each(history.shutdown.as_slice());
        self.each(&history.troubles);
    }

    fn each(self, events: &[impl fmt::Debug]) {
        if self == Self::On {
            for (index, event) in events.iter().enumerate() {
                println!("{index}: {}", short(&format!("{event:?}")));
            }
        }
    }
}

fn describe(call: &Call, reply: &Reply) -> String {
    let version = |encoded: &bytes::Bytes| id_of_body(&Entry::decode(encoded.clone())?.body);
    match (call, reply) {
        (Call::Read { key, .. }, Reply::Found(found)) => {
            format!("Read {:?} -> {:?} {:?}", key.variant, version(&found.stored), found.epoch)
        }
        (Call::Acquire(call), _) => format!("{:?} {:?} -> {reply:?}", call.mode, call.key.variant),
        (Call::Finish(call), _) => {
            let value = call.value.as_ref().and_then(|write| version(&write.encoded));
            format!("Finish {:?} {value:?} {:?} -> {reply:?}", call.key.variant, call.outcome)
        }
        (Call::Release { key, .. }, _) => format!("Release {:?} -> {reply:?}", key.variant),
        (Call::KeepVoided { write, .. }, _) => format!("KeepVoided {:?}", version(&write.encoded)),
        (Call::Renew { .. }, _) => format!("Renew -> {reply:?}"),
        (Call::Heartbeat(_), _) => format!("Heartbeat -> {reply:?}"),
        _ => format!("{call:?} -> {reply:?}"),
    }
}

/// Cuts each digest down to its first byte.
pub(super) fn short(text: &str) -> String {
    let mut parts = text.split("Digest([");
    let mut out = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (bytes, rest) = part.split_once("])").unwrap_or_default();
        out.push('@');
        out.push_str(bytes.split(',').next().unwrap_or_default());
        out.push_str(rest);
    }
    out
}
