//! The manual's table of a cache's defaults, against the code.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tower_stampede::Settings;

/// Returns each row's setting and default, which are the first two pieces of code in the row.
fn documented() -> Vec<(&'static str, &'static str)> {
    let manual = include_str!("../../docs/guide.md");
    let section = manual.lines().skip_while(|line| *line != "## Settings").skip(1);
    let rows = section.take_while(|line| !line.starts_with("## "));
    rows.filter_map(|line| line.strip_prefix("| `"))
        .map(|row| {
            let (name, rest) = row.split_once("` | `").expect(row);
            (name, rest.split_once('`').expect(row).0)
        })
        .collect()
}

#[test]
fn each_documented_default_is_the_real_one() {
    for (name, default) in documented() {
        // A duration is not JSON until it is in quotes.
        let value = serde_json::from_str(default).unwrap_or_else(|_| Value::from(default));
        let settings: Settings = serde_json::from_value(json!({ name: value })).expect(name);
        assert_eq!(settings, Settings::default(), "`{name}` is not {default} by default");
    }
}

#[test]
fn every_setting_is_documented() {
    // The fields are private, but the debug output has each on a line of its own.
    let debug = format!("{:#?}", Settings::default());
    let fields: BTreeSet<_> =
        debug.lines().filter_map(|line| Some(line.trim().split_once(": ")?.0)).collect();
    assert!(fields.contains("lease"), "{debug}");
    assert_eq!(documented().into_iter().map(|(name, _)| name).collect::<BTreeSet<_>>(), fields);
}
