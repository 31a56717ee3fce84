//! Invalidations with the names that their users gave, for the log.

use std::sync::Arc;

use crate::store::{Invalidation, Outgoing};

/// A longer name is left out, since a shortened one would purge something else.
const LONGEST_NAME: usize = 2048;

#[derive(Clone, Debug)]
pub(crate) struct Named {
    pub item: Outgoing,
    name: Option<UsersName>,
}

#[derive(Clone, Debug)]
struct UsersName {
    /// The option of `stampede invalidate` that takes such a name.
    option: &'static str,
    text: Arc<str>,
}

impl Named {
    pub(crate) fn key(what: Invalidation, key: &str) -> Self {
        Self::new(what, "--key", key)
    }

    /// The URL has to be absolute.
    pub(crate) fn url(what: Invalidation, url: &str) -> Self {
        Self::new(what, "--url", url)
    }

    pub(crate) fn tag(what: Invalidation, tag: &str) -> Self {
        Self::new(what, "--tag", tag)
    }

    fn new(what: Invalidation, option: &'static str, text: &str) -> Self {
        // A line break would let a client write log lines of its own.
        let is_fit = text.len() <= LONGEST_NAME && !text.contains(char::is_control);
        let name = is_fit.then(|| UsersName { option, text: text.into() });
        Self { item: what.into(), name }
    }

    /// The argument with which `stampede invalidate` makes up for it, quoted for a shell.
    pub(super) fn argument(&self) -> Option<String> {
        let UsersName { option, text } = self.name.as_ref()?;
        Some(format!("{option}='{}'", text.replace('\'', r"'\''")))
    }

    pub(super) fn has_name(&self) -> bool {
        self.name.is_some()
    }
}

impl From<Outgoing> for Named {
    fn from(item: Outgoing) -> Self {
        Self { item, name: None }
    }
}

impl From<Invalidation> for Named {
    fn from(what: Invalidation) -> Self {
        Outgoing::from(what).into()
    }
}
