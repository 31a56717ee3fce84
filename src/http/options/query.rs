//! Which parts of a query count for the key.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use crate::http::rules::fields::Names;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct QueryRules {
    pub ignored: Names,
    pub only: Option<Names>,
    pub sorted: bool,
}

fn name(parameter: &str) -> Cow<'_, [u8]> {
    percent_decode_str(parameter.split('=').next().unwrap_or_default()).into()
}

impl QueryRules {
    /// Returns the query as the key has it, or `None` if nothing is left of it.
    pub(crate) fn apply<'a>(&self, query: &'a str) -> Option<Cow<'a, str>> {
        if self.ignored.is_empty() && self.only.is_none() && !self.sorted {
            return Some(query.into());
        }
        let mut kept: Vec<_> =
            query.split('&').filter(|parameter| self.counts(parameter)).collect();
        // The sort is stable, because the order of a repeated parameter may matter.
        if self.sorted && !query.contains(';') {
            kept.sort_by_cached_key(|parameter| name(parameter));
        }
        (!kept.is_empty()).then(|| kept.join("&").into())
    }

    /// In doubt a parameter counts, since a service may read it more loosely than we do.
    fn counts(&self, parameter: &str) -> bool {
        let name = name(parameter);
        let spaced: Vec<_> =
            name.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect();
        let is_allowed = |only: &Names| {
            // `id[]` and `id[0]` are forms of `id`.
            let stem = name.split(|byte| *byte == b'[').next().unwrap_or_default();
            [&name, &spaced[..], stem]
                .iter()
                .any(|form| only.contain(form, <[u8]>::eq_ignore_ascii_case))
        };
        // Some services split at `;` too, and would find another parameter in there.
        parameter.contains(';')
            || (!self.ignored.contain(&name, <[u8]>::eq)
                && self.only.as_ref().is_none_or(is_allowed))
    }
}
