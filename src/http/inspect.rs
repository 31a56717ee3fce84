//! What is stored for a URL, for operators.

use super::invalidations::{parse, spellings};
use super::options::query::QueryRules;
use super::stored::Stored;
use crate::cache::{Cache, Inspection};
use crate::coherence::EntryCopy;
use crate::engine::MissReason;
use crate::error::Error;
use crate::store::Name;

impl Cache {
    /// Like [`inspect`](Self::inspect), for each variant and user of this absolute URL.
    ///
    /// # Errors
    ///
    /// As [`inspect`](Self::inspect), and [`Error::Invalid`] for a URL without a host.
    pub async fn inspect_url(&self, url: &str) -> Result<Vec<Inspection>, Error> {
        let mut found = Vec::new();
        for name in names_of(url)? {
            found.extend(self.inspect_resource(&name, is_response).await?);
        }
        Ok(found)
    }

    /// Like [`explain_miss`](Self::explain_miss), for this absolute URL.
    ///
    /// # Errors
    ///
    /// As [`inspect_url`](Self::inspect_url).
    pub async fn explain_miss_of_url(&self, url: &str) -> Result<Vec<String>, Error> {
        let other_variant = |copy: &EntryCopy| {
            let vary = Stored::decode(&copy.content.entry)?.vary;
            let mut names: Vec<_> = vary.iter().map(ToString::to_string).collect();
            names.extend(copy.head().notes.headers().map(str::to_owned));
            (!names.is_empty()).then_some(MissReason::OtherVariant(names))
        };
        self.explain_resources(&names_of(url)?, is_response, other_variant).await
    }
}

/// The other entries of a URL are Vary indexes.
fn is_response(copy: &EntryCopy) -> bool {
    Stored::decode(&copy.content.entry).is_some_and(|stored| stored.head.is_some())
}

fn names_of(url: &str) -> Result<Vec<Name>, Error> {
    let rules = &QueryRules::default();
    let mut names = spellings(&parse(url, None)?, url, |url| {
        let mut name = url.resource(rules);
        name.canonical = url.canonical(rules);
        name
    });
    names.dedup_by_key(|name| name.resource());
    Ok(names)
}
