//! What an entry says to operators: its version, and the names of its keyed headers and its tags.
//!
//! Format 1 has no field for these. So they are stored in pieces among the tags, where a reader that
//! knows no notes takes them for tags that are never invalidated. Such a reader also copies the
//! pieces into the entries that it builds from this one, where those of several inputs get mixed. That
//! is harmless: a name counts only if it has a tag's digest, and that reader sees no entry of a version.

use std::sync::Arc;

use super::keys::Digest;

/// A piece is this mark, its index, and then text that is padded with zeros.
const MARK: &[u8; 8] = b"STPnotes";
const PIECE_TEXT: usize = Digest::LEN - MARK.len() - 1;

/// The tags whose names do not fit into so many bytes are known only by their digests.
const LONGEST: usize = 512;

/// Starts the line of a header. No tag's name has a control character.
const HEADER: char = '\t';

/// A tag on its way into an entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tag {
    pub digest: Digest,
    /// `None` if it is not known, or not fit for a log line.
    name: Option<Arc<str>>,
}

impl Tag {
    pub(crate) fn new(name: impl AsRef<[u8]>) -> Self {
        let text = str::from_utf8(name.as_ref()).ok();
        let text = text.filter(|text| text.len() < LONGEST && !text.contains(char::is_control));
        Self { digest: Digest::of(&name), name: text.map(Arc::from) }
    }

    /// Its name in quotes, or else the start of its digest.
    pub(crate) fn describe(&self) -> String {
        match &self.name {
            Some(name) => format!("{name:?}"),
            None => format!("#{:.8}", self.digest.to_string()),
        }
    }
}

/// The version, which may be empty, and then a line for each header and each tag.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Notes(String);

impl Notes {
    pub(crate) fn new(version: Option<&str>) -> Self {
        Self(version.unwrap_or_default().to_owned())
    }

    pub(crate) fn with_headers(mut self, names: &[String]) -> Self {
        for name in names {
            self.add_line(&format!("{HEADER}{name}"));
        }
        self
    }

    pub(crate) fn with_tags<'a>(mut self, tags: impl IntoIterator<Item = &'a Tag>) -> Self {
        for name in tags.into_iter().filter_map(|tag| tag.name.as_deref()) {
            self.add_line(name);
        }
        self
    }

    fn add_line(&mut self, line: &str) {
        if self.0.len() + line.len() < LONGEST {
            self.0.push('\n');
            self.0.push_str(line);
        }
    }

    pub(crate) fn headers(&self) -> impl Iterator<Item = &str> {
        self.0.split('\n').filter_map(|line| line.strip_prefix(HEADER))
    }

    pub(crate) fn version(&self) -> Option<&str> {
        self.0.split('\n').next().filter(|version| !version.is_empty())
    }

    /// Gives each of these tags its name, if that is in the notes.
    pub(crate) fn name_tags(&self, digests: &[Digest]) -> Vec<Tag> {
        let named: Vec<_> = self.0.split('\n').skip(1).map(Tag::new).collect();
        let find = |digest: &Digest| {
            let found = named.iter().find(|tag| tag.digest == *digest).cloned();
            found.unwrap_or(Tag { digest: *digest, name: None })
        };
        digests.iter().map(find).collect()
    }

    pub(super) fn pieces(&self) -> impl Iterator<Item = Digest> {
        self.0.as_bytes().chunks(PIECE_TEXT).zip(0..=u8::MAX).map(|(text, index)| {
            let piece = [MARK, &[index][..], text].concat();
            Digest(std::array::from_fn(|place| piece.get(place).copied().unwrap_or(0)))
        })
    }

    /// Takes the pieces out of the stored tags.
    pub(super) fn extract(tags: &mut Vec<Digest>) -> Self {
        let mut text = Vec::new();
        for piece in tags.extract_if(.., |tag| tag.0.starts_with(MARK)) {
            text.extend(piece.0[MARK.len() + 1..].iter().filter(|byte| **byte != 0));
        }
        Self(String::from_utf8(text).unwrap_or_default())
    }
}
