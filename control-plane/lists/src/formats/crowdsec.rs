//! CrowdSec's decisions: from its local API, or inside the alerts that `cscli decisions list -o json` prints.

use serde::Deserialize;
use serde_json::value::RawValue;
use sidegate_shared::target::Target;

use super::json::{Lines, broken};
use crate::{
    label::Label,
    reading::{NotAList, Options, Reading},
};

#[derive(Deserialize)]
struct Alert<'a> {
    #[serde(borrow)]
    decisions: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct Decision {
    scope: String,
    value: String,
    #[serde(rename = "type")]
    kind: String,
    duration: String,
    #[serde(default)]
    scenario: String,
    #[serde(default)]
    simulated: bool,
}

/// With no decision left, CrowdSec answers `null`.
pub fn fits(text: &str) -> bool {
    let text = text.trim();
    let start = &text[..text.floor_char_boundary(4000)];
    let keys = ["\"origin\"", "\"scope\"", "\"value\"", "\"type\"", "\"duration\""];
    text == "null" || (text.starts_with('[') && keys.iter().all(|key| start.contains(key)))
}

pub fn read(text: &str, options: &Options, reading: &mut Reading) -> Result<(), NotAList> {
    let items: Option<Vec<&RawValue>> = serde_json::from_str(text).map_err(broken)?;
    let keeps_expiry = !options.ignore.iter().any(|key| key == "duration");
    let mut lines = Lines::new(text);
    for item in items.unwrap_or_default() {
        let decisions =
            serde_json::from_str(item.get()).ok().and_then(|alert: Alert<'_>| alert.decisions);
        for decision in decisions.unwrap_or_else(|| vec![item]) {
            let line = lines.of(decision);
            match serde_json::from_str::<Decision>(decision.get()) {
                Ok(decision) => decision.read(line, keeps_expiry, reading),
                Err(_) => reading.unreadable.note(
                    line,
                    "a decision has a scope, a value, a type and a duration; give --format json if this is not from CrowdSec",
                ),
            }
            reading.check_size()?;
        }
    }
    Ok(())
}

impl Decision {
    fn read(&self, line: usize, keeps_expiry: bool, reading: &mut Reading) {
        let Self { scope, value, kind, .. } = self;
        if !["ip", "range"].iter().any(|known| scope.eq_ignore_ascii_case(known)) {
            reading.skipped.note(line, format_args!("{scope} {value:?} is no address"));
        } else if !kind.eq_ignore_ascii_case("ban") {
            reading.skipped.note(line, format_args!("a decision of type {kind:?} is no ban"));
        } else if self.simulated {
            reading.skipped.note(line, "the decision is only simulated");
        } else {
            let left = if keeps_expiry { &self.duration } else { "" };
            reading.ban(line, value.parse::<Target>(), Label::new(&self.scenario, left));
        }
    }
}
