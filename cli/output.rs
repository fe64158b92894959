//! Printing that all commands share.

use std::io::{self, Write};

use anyhow::Result;
use comfy_table::{Table, presets::NOTHING};
use serde::Serialize;
use sidegate_proto::{Enforcement, Wait};
use sidegate_shared::plural::count;

use crate::flags::{Change, Common};

/// Ends the command with exit code 3.
#[derive(Debug)]
pub struct NotEnforced(String);

impl std::fmt::Display for NotEnforced {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NotEnforced {}

impl Change {
    pub fn wait(&self) -> Option<Wait> {
        Some(Wait { skip: self.no_wait, timeout: self.timeout.clone() })
    }

    pub fn reason(&self) -> String {
        self.reason.clone().unwrap_or_default()
    }
}

/// Keeps other people's text from moving the cursor or starting a line.
pub fn tame(text: &str) -> String {
    let unruly =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if unruly(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// Lines of text, each made safe for a terminal.
#[derive(Default)]
pub struct Text(String);

impl Text {
    pub fn line(&mut self, line: impl AsRef<str>) {
        self.0 += &(tame(line.as_ref()) + "\n");
    }

    /// Leaves out a table with no rows, and columns with no values.
    pub fn table<const N: usize>(
        &mut self,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let rows: Vec<_> = rows.into_iter().collect();
        let columns: Vec<_> =
            (0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
        if columns.is_empty() {
            return;
        }
        let mut table = Table::new();
        table.load_style(NOTHING).set_header(columns.iter().map(|&column| header[column]));
        table.add_rows(rows.iter().map(|row| columns.iter().map(|&column| tame(&row[column]))));
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        if !self.0.is_empty() {
            self.0.push('\n');
        }
        self.0 += &(table.trim_fmt() + "\n");
    }

    /// Prints this text, or with `--json` the value that it was made from.
    pub fn print(self, common: &Common, value: &impl Serialize) -> Result<()> {
        let text = if common.json { serde_json::to_string_pretty(value)? + "\n" } else { self.0 };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }

    /// Says what was done and how far it is in force.
    pub fn done(summary: &str, enforcement: Option<&Enforcement>) -> Self {
        let mut text = Self::default();
        text.line(match enforcement.filter(|enforcement| enforcement.waited) {
            Some(Enforcement { enforced, lagging, elapsed_ms, .. }) => {
                match lagging.len() as u32 + enforced {
                    0 => format!("{summary}. Stored."),
                    all if lagging.is_empty() => format!(
                        "{summary}. In force on {} after {elapsed_ms:.1} ms.",
                        count(all, "sidecar", "sidecars")
                    ),
                    all => format!("{summary}. In force on {enforced} of {all} sidecars."),
                }
            }
            None => format!("{summary}. Stored; not waiting for the sidecars."),
        });
        text
    }
}

pub fn require_enforced(enforcement: Option<&Enforcement>) -> Result<()> {
    let Some(enforcement) = enforcement.filter(|enforcement| enforcement.waited) else {
        return Ok(());
    };
    if !enforcement.unsaved.is_empty() {
        let names = tame(&enforcement.unsaved.join(", "));
        writeln!(
            io::stderr(),
            "warning: these sidecars cannot write to disk, and would forget this in a restart without the control plane: {names}"
        )?;
    }
    if enforcement.lagging.is_empty() {
        if enforcement.enforced == 0 {
            writeln!(
                io::stderr(),
                "warning: there is no sidecar on the roster, so nothing enforces this yet"
            )?;
        }
        return Ok(());
    }
    let laggards: String = enforcement
        .lagging
        .iter()
        .map(|laggard| format!("\n  {}: {}", tame(&laggard.name), tame(&laggard.reason)))
        .collect();
    Err(NotEnforced(format!(
        "the change is stored, but these sidecars do not enforce it yet:{laggards}"
    ))
    .into())
}
