//! What one layer's key says about the caller.

use crate::http::options::credentials::Credentials;
use crate::http::options::{Options, PartKind, PartValues};

/// A layer's options, and the values that its key parts had for one request.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub options: &'a Options,
    pub parts: &'a PartValues,
}

impl View<'_> {
    /// Whether the layer's key says which user asks.
    pub(super) fn knows_user(self) -> bool {
        self.options.per_user() && self.has_all_parts()
    }

    /// Whether the request has no user, and the layer gives such requests one entry.
    pub(super) fn is_anonymous(self) -> bool {
        let mut parts = self.options.key_parts.iter().zip(self.parts);
        self.options.share_anonymous
            && self.options.per_user()
            && !parts.any(|(part, value)| part.kind == PartKind::User && value.is_some())
    }

    fn has_all_parts(self) -> bool {
        self.parts.iter().all(Option::is_some)
    }

    /// What the layer has been told to do with whatever identifies this caller, if anything.
    pub(super) fn treatment(self) -> Option<Credentials> {
        match self.options.credentials.mode {
            Some(Credentials::Separate) => Some(Credentials::Separate),
            // The key says who asks, so nothing else needs to.
            _ if self.options.names_caller() && self.has_all_parts() => Some(Credentials::Shared),
            mode => mode,
        }
    }
}
