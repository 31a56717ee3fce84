//! The request extensions whose types the layer does not know. One of them may name the user.

use std::fmt::{self, Write};

use http::Extensions;

use crate::http::lists::{TypeKind, type_kind};
use crate::http::options::Options;

/// Stands for the types if their names cannot be read.
pub(crate) const UNREADABLE: &str = "(unreadable)";

/// The names of the types that are neither on the built-in list nor named by an option.
#[inline]
pub(crate) fn unknown_types(extensions: &Extensions, options: &Options) -> Vec<String> {
    let mut unknown = Vec::new();
    if extensions.is_empty() {
        return unknown;
    }
    let mut count = 0;
    let mut names = TypeNames(|name: &str| {
        count += 1;
        if !is_known(name, options) {
            unknown.push(name.to_owned());
        }
    });
    // Only `Debug` lists the types. Its form may change, so the names have to add up.
    if write!(names, "{extensions:?}").is_err() || count != extensions.len() {
        return vec![UNREADABLE.to_owned()];
    }
    unknown
}

#[inline]
pub(crate) fn is_known(name: &str, options: &Options) -> bool {
    let is_listed = match type_kind(name) {
        TypeKind::Harmless => true,
        TypeKind::Nested => cfg!(feature = "axum") || options.original_uri.is_some(),
        TypeKind::OtherAxum => options.original_uri.is_some(),
        TypeKind::Unknown => false,
    };
    is_listed || options.known_types.contains(&name)
}

/// Takes `{A, B}`, which is written with each name in one piece.
struct TypeNames<F>(F);

impl<F: FnMut(&str)> Write for TypeNames<F> {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        if !matches!(piece, "{" | ", " | "}") {
            (self.0)(piece);
        }
        Ok(())
    }
}
