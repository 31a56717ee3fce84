//! Searches a response for its caller's addresses, as its body arrives.

use std::io::{self, Write};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use http_body::{Body, Frame, SizeHint};
use memchr::memmem;
use tower::BoxError;

use crate::http::body::BoxBody;
use crate::http::codings::{Sink, decoder};
use crate::http::memory::Sighting;
use crate::http::rules::fields::members;

/// The longest text of an address, and so the most that can lie across two chunks.
const LONGEST_ADDRESS: usize = 45;

/// What is looked for in one response, and what has been found.
pub(crate) struct Watch {
    own: Vec<Arc<str>>,
    /// What the key's last response showed.
    last: Option<Sighting>,
    found_own: OnceLock<Arc<str>>,
    found_last: AtomicBool,
    /// Is told the sighting once the response has been searched to its end.
    remember: Box<dyn Fn(Option<Sighting>) + Send + Sync>,
}

impl Watch {
    pub(crate) fn new(
        own: Vec<Arc<str>>,
        last: Option<Sighting>,
        remember: impl Fn(Option<Sighting>) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            own,
            last,
            found_own: OnceLock::new(),
            found_last: AtomicBool::new(false),
            remember: Box::new(remember),
        })
    }

    pub(crate) fn search_fields(&self, fields: &HeaderMap) {
        for value in fields.values() {
            self.search(value.as_bytes());
        }
    }

    /// Returns the body, which is searched before each frame of it is handed on. Returns `Err` with
    /// the body as it is, if the layer cannot read its coding.
    pub(crate) fn search_body(
        self: &Arc<Self>,
        head: &HeaderMap,
        body: BoxBody,
    ) -> Result<BoxBody, BoxBody> {
        let mut codings = members(head, CONTENT_ENCODING).peekable();
        let mut decoded = None;
        if codings.peek().is_some() {
            let plain: Sink<'static> = Box::new(Search::new(self));
            match codings.try_fold(plain, decoder) {
                Some(sink) => decoded = Some(sink),
                None => return Err(body),
            }
        }
        Ok(Box::pin(WatchedBody { body, raw: Search::new(self), decoded }))
    }

    pub(crate) fn has_found_own(&self) -> bool {
        self.found_own.get().is_some()
    }

    pub(crate) fn follows_sighting(&self) -> bool {
        self.last.is_some()
    }

    /// Whether the key's last responses have shown that each caller gets a page of its own.
    pub(crate) fn depended_on_address(&self) -> bool {
        self.last.as_ref().is_some_and(|last| last.depends_on_address)
    }

    /// Returns what has been found so far, and remembers it for the key's next compute.
    pub(crate) fn conclude(&self) -> Option<Sighting> {
        let sighting = self.found_own.get().map(|address| {
            let depends_on_address = match &self.last {
                Some(last) if self.own.contains(&last.address) => last.depends_on_address,
                Some(_) => !self.found_last.load(SeqCst),
                None => false,
            };
            Sighting { address: address.clone(), depends_on_address }
        });
        (self.remember)(sighting.clone());
        sighting
    }

    /// A longer number that holds the address counts too, which costs at most one compute.
    fn search(&self, text: &[u8]) {
        let is_shown = |address: &str| memmem::find(text, address.as_bytes()).is_some();
        if !self.has_found_own()
            && let Some(address) = self.own.iter().find(|address| is_shown(address))
        {
            self.found_own.get_or_init(|| address.clone());
        }
        if self.last.as_ref().is_some_and(|last| is_shown(&last.address)) {
            self.found_last.store(true, SeqCst);
        }
    }
}

/// Searches a text that comes in pieces.
struct Search {
    watch: Arc<Watch>,
    /// The end of the text so far.
    tail: Vec<u8>,
}

impl Search {
    fn new(watch: &Arc<Watch>) -> Self {
        Self { watch: watch.clone(), tail: Vec::new() }
    }

    fn add(&mut self, piece: &[u8]) {
        self.tail.extend_from_slice(&piece[..piece.len().min(LONGEST_ADDRESS)]);
        self.watch.search(&self.tail);
        if piece.len() > LONGEST_ADDRESS {
            self.watch.search(piece);
            self.tail = piece[piece.len() - LONGEST_ADDRESS..].to_vec();
        } else {
            self.tail.drain(..self.tail.len().saturating_sub(LONGEST_ADDRESS));
        }
    }
}

impl Write for Search {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        self.add(piece);
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct WatchedBody {
    body: BoxBody,
    raw: Search,
    /// `None` without a coding, and once the body has turned out not to have the one that it claims.
    decoded: Option<Sink<'static>>,
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let next = ready!(self.body.as_mut().poll_frame(cx));
        if let Some(Ok(frame)) = &next {
            if let Some(data) = frame.data_ref() {
                self.raw.add(data);
                self.decoded
                    .take_if(|sink| sink.write_all(data).and_then(|()| sink.flush()).is_err());
            } else if let Some(trailers) = frame.trailers_ref() {
                self.raw.watch.search_fields(trailers);
            }
        }
        if next.is_none() || self.body.is_end_stream() {
            self.raw.watch.conclude();
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
