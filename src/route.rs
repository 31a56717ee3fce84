//! A route: the computes that are alike in cost, and that share one part of the slots.

use std::sync::Arc;

/// Longer names are cut, since they go to the store with each report.
const MAX_NAME: usize = 80;

/// The route of the keys that have no prefix.
const UNNAMED: &str = "(values)";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    name: Arc<str>,
    /// The program chose the name. Otherwise a client may have invented it.
    is_declared: bool,
}

impl Route {
    /// A route that the program names: a path pattern, or a handle's name.
    pub(crate) fn declared(name: &str) -> Self {
        Self { name: printable(name), is_declared: true }
    }

    /// The path's first segment.
    pub(crate) fn of_path(path: &str) -> Self {
        let segment = path.split('/').find(|segment| !segment.is_empty()).unwrap_or_default();
        Self { name: printable(&format!("/{segment}")), is_declared: false }
    }

    /// The key up to its first `:`. A whole key never becomes a name, since names reach the log.
    pub(crate) fn of_key(key: &str) -> Self {
        match key.split_once(':') {
            Some((prefix, _)) => Self { name: printable(prefix), is_declared: false },
            None => Self::default(),
        }
    }

    pub(crate) fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub(crate) fn is_declared(&self) -> bool {
        self.is_declared
    }
}

impl Default for Route {
    fn default() -> Self {
        Self::declared(UNNAMED)
    }
}

fn printable(name: &str) -> Arc<str> {
    name[..name.floor_char_boundary(MAX_NAME)].replace(char::is_control, "?").into()
}
