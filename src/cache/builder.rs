//! Makes a cache.

use std::sync::Arc;
use std::time::Duration;

use super::handle::Cache;
use crate::config::{Config, Settings, for_all_settings};
use crate::engine::Engine;
use crate::error::Error;
use crate::store::{Namespace, Store};

impl Cache {
    /// A cache with the default settings.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless the namespace is 1 to 64 ASCII letters, digits or any of `-_.:/`.
    pub fn new(store: &Store, namespace: &str) -> Result<Self, Error> {
        Self::builder(store, namespace).build()
    }

    /// A cache with other settings.
    pub fn builder(store: &Store, namespace: &str) -> CacheBuilder {
        CacheBuilder {
            store: store.clone(),
            namespace: namespace.to_owned(),
            config: Config::default(),
        }
    }
}

/// Builds a [`Cache`] with other settings than the defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheBuilder {
    store: Store,
    namespace: String,
    config: Config,
}

/// Defines each setting's method.
macro_rules! methods {
    ($($(#[$doc:meta])+ $name:ident($argument:ty) $reader:literal by $read:path => $type:ty = $default:expr;)+) => {
        impl CacheBuilder {$(
            $(#[$doc])+
            pub fn $name(mut self, $name: $argument) -> Self {
                self.config.$name = From::from($name);
                self
            }
        )+}
    };
}

for_all_settings!(methods);

impl CacheBuilder {
    /// Replaces all settings with those from your configuration.
    pub fn settings(self, settings: Settings) -> Self {
        Self { config: settings.0, ..self }
    }

    /// Checks the settings and builds the cache.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] names the setting that cannot work.
    pub fn build(self) -> Result<Cache, Error> {
        self.config.check()?;
        let namespace = Namespace::new(&self.namespace)?.with_version(self.config.version.text());
        let engine = Engine::new(self.store, namespace, self.config.in_effect())?;
        Ok(Cache { timeouts: engine.config.timeouts(), engine: Arc::new(engine) })
    }
}
