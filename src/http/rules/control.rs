//! `Cache-Control` or a targeted field (RFC 9213), as a response states it.

use std::time::Duration;

use http::header::CACHE_CONTROL;
use http::{HeaderMap, HeaderName, HeaderValue};
use sfv::{BareItem, Dictionary, ListEntry, Parser};

use super::fields::{members, number, pair};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Control {
    /// The directives are from a targeted field, so `Expires` does not count.
    pub is_targeted: bool,
    pub no_store: bool,
    pub no_cache: bool,
    pub private: bool,
    /// `must-revalidate` or `proxy-revalidate`.
    pub must_revalidate: bool,
    pub must_understand: bool,
    pub max_age: Option<Duration>,
    pub s_maxage: Option<Duration>,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
}

impl Control {
    /// The directives of the `targeted` field, or else those of `Cache-Control`.
    pub(crate) fn obeyed(headers: &HeaderMap, targeted: Option<&HeaderName>) -> Self {
        let general = Self::of(headers);
        let Some(mut control) = targeted.and_then(|name| Self::targeted(headers, name)) else {
            return general;
        };
        // A field such as `content="ESI/1.0"` was not written to allow storing.
        if control.max_age.or(control.s_maxage).is_none() {
            control.private |= general.private;
            control.no_store |= general.no_store;
        }
        control
    }

    fn of(headers: &HeaderMap) -> Self {
        let mut control = Self::default();
        for (name, value) in members(headers, CACHE_CONTROL).map(pair) {
            // A malformed time is none at all, and of two the first counts.
            let seconds = Some(Duration::from_secs(value.and_then(number).unwrap_or(0)));
            let first = |field: &mut Option<Duration>| *field = field.or(seconds);
            match &name.to_ascii_lowercase()[..] {
                b"no-store" => control.no_store = true,
                b"no-cache" => control.no_cache = true,
                b"private" => control.private = true,
                b"must-revalidate" | b"proxy-revalidate" => control.must_revalidate = true,
                b"must-understand" => control.must_understand = true,
                b"max-age" => first(&mut control.max_age),
                b"s-maxage" => first(&mut control.s_maxage),
                b"stale-while-revalidate" => first(&mut control.stale_while_revalidate),
                b"stale-if-error" => first(&mut control.stale_if_error),
                _ => {}
            }
        }
        // `public; private` is malformed, but what its author meant is plain.
        let words =
            headers.get_all(CACHE_CONTROL).iter().filter(|line| !line.as_bytes().contains(&b'"'));
        for word in words.flat_map(|line| line.as_bytes().split(|byte| b",; \t".contains(byte))) {
            control.private |= word.eq_ignore_ascii_case(b"private");
            control.no_store |= word.eq_ignore_ascii_case(b"no-store");
            control.no_cache |= word.eq_ignore_ascii_case(b"no-cache");
        }
        control
    }

    /// Returns `None` if the field has to be ignored, because it is absent, empty or malformed.
    ///
    /// A directive with a value of the wrong type is left out. If that leaves nothing, the field
    /// counts as empty.
    fn targeted(headers: &HeaderMap, name: &HeaderName) -> Option<Self> {
        let lines: Vec<_> = headers.get_all(name).iter().map(HeaderValue::as_bytes).collect();
        let directives =
            Parser::new(lines.join(&b", "[..]).trim_ascii()).parse::<Dictionary>().ok()?;
        let mut control = Self::default();
        for (name, entry) in &directives {
            let value = match entry {
                ListEntry::Item(item) => Some(&item.bare_item),
                ListEntry::InnerList(_) => None,
            };
            control.is_targeted |= control.apply_structured(name.as_str(), value).is_some();
        }
        control.is_targeted.then_some(control)
    }

    /// Returns `None` if the value has the wrong type for the directive.
    fn apply_structured(&mut self, name: &str, value: Option<&BareItem>) -> Option<()> {
        let flag = value.and_then(BareItem::as_boolean).filter(|is_set| *is_set);
        let names_fields = matches!(value, Some(BareItem::String(_) | BareItem::Token(_)));
        let flag_or_fields = flag.or(names_fields.then_some(true));
        let integer = value.and_then(BareItem::as_integer).map(i64::from);
        let seconds = integer.and_then(|seconds| seconds.try_into().ok()).map(Duration::from_secs);
        match name {
            "no-store" => self.no_store = flag?,
            "no-cache" => self.no_cache = flag_or_fields?,
            "private" => self.private = flag_or_fields?,
            "must-revalidate" | "proxy-revalidate" => self.must_revalidate = flag?,
            "must-understand" => self.must_understand = flag?,
            "max-age" => self.max_age = Some(seconds?),
            "s-maxage" => self.s_maxage = Some(seconds?),
            "stale-while-revalidate" => self.stale_while_revalidate = Some(seconds?),
            "stale-if-error" => self.stale_if_error = Some(seconds?),
            _ => {}
        }
        Some(())
    }
}

pub(crate) fn has_directive(headers: &HeaderMap, directive: &str) -> bool {
    members(headers, CACHE_CONTROL).any(|member| member.eq_ignore_ascii_case(directive.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse<T: AsRef<[u8]>>(lines: impl IntoIterator<Item = T>) -> Control {
        let values = lines.into_iter().flat_map(|line| HeaderValue::from_bytes(line.as_ref()));
        Control::of(&values.map(|value| (CACHE_CONTROL, value)).collect())
    }

    #[test]
    fn case_quotes_spacing_order_and_lines_make_no_difference() {
        for seed in 0..2000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let max_age = rng.u64(..100_000);
            let window = rng.u64(..100);
            let private = rng.bool();
            let mut directives = vec![
                ("max-age", Some(max_age.to_string())),
                ("stale-if-error", Some(window.to_string())),
                (if private { "private" } else { "public" }, None),
            ];
            rng.shuffle(&mut directives);
            let mut text = String::from(r#"other="a, no-store, \" no-cache""#);
            for (name, value) in directives {
                text += [",", " , ", ",,\t", "\n"][rng.usize(..4)];
                text.extend(
                    name.chars().map(|c| if rng.bool() { c.to_ascii_uppercase() } else { c }),
                );
                let quote = if rng.bool() { "\"" } else { "" };
                text += &value.map(|value| format!("={quote}{value}{quote}")).unwrap_or_default();
            }
            let expected = Control {
                private,
                max_age: Some(Duration::from_secs(max_age)),
                stale_if_error: Some(Duration::from_secs(window)),
                ..Control::default()
            };
            assert_eq!(parse(text.lines()), expected, "seed {seed}: {text}");
        }
    }

    #[test]
    fn no_bytes_before_it_hide_private() {
        for seed in 0..20_000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let alphabet = b"\",=;\\ \tamx-ge0159\xff";
            let mut line: Vec<u8> =
                (0..rng.u8(..30)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
            line.extend_from_slice(b", private");
            assert!(parse([line]).private, "seed {seed}");
        }
    }

    #[test]
    fn a_wrong_separator_does_not_hide_private() {
        assert!(parse(["max-age=60; private"]).private);
        assert!(parse(["public no-store"]).no_store);
    }
}
