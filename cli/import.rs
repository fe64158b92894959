//! `ban import`.

use std::{
    io::{self, Write},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;
use sidegate_lists::{self as lists, Label, Remarks};
use sidegate_proto as pb;
use sidegate_shared::{
    plural::count,
    table::Table,
    time::{Expiry, rfc3339},
};

use crate::{
    client::call,
    flags::{Common, Import},
    output::{Text, require_enforced, tame},
};

const TARGETS_A_MESSAGE: usize = 20_000;
const GROUPS_A_MESSAGE: usize = 1000;

pub async fn run(common: &Common, flags: Import) -> Result<()> {
    let name = if flags.file.as_os_str() == "-" {
        "standard input".to_owned()
    } else {
        flags.file.display().to_string()
    };
    let bar = ProgressBar::new_spinner().with_message(format!("Reading {name}"));
    bar.enable_steady_tick(std::time::Duration::from_millis(100));
    let options = lists::Options {
        encoding: flags.encoding.clone(),
        column: flags.column.clone(),
        ignore: flags.ignore.clone(),
    };
    let reading = load(&flags)
        .map_err(anyhow::Error::from)
        .and_then(|bytes| Ok(lists::read(&bytes, flags.format, &options)?));
    bar.finish_and_clear();
    let (format, reading) = reading.with_context(|| name.clone())?;
    remark(&name, &reading.unreadable, "")?;
    remark(&name, &reading.skipped, "skipped: ")?;
    if reading.unreadable.count > 0 && !flags.skip_invalid {
        let lines = count(reading.unreadable.count as u64, "line", "lines");
        bail!(
            "{name}: {lines} cannot be read as {format}, so nothing was imported; correct the file, or give another --format, or --skip-invalid"
        );
    }
    ensure!(
        reading.entries > 0 || flags.force,
        "{name}, read as {format}, has no bans, so nothing was imported; to empty a list with it, give --force"
    );

    let groups: Arc<Vec<_>> = Arc::new(
        reading.groups.into_iter().map(|(label, targets)| (label, targets.into_table())).collect(),
    );
    let first = pb::ImportRequest {
        list: flags.replace.clone().unwrap_or_default(),
        replace: flags.replace.is_some(),
        duration: flags.duration.unwrap_or_default(),
        reason: flags.change.reason(),
        force: flags.force,
        wait: flags.change.wait(),
        include_private: flags.include_private,
        dry_run: flags.dry_run,
        ..Default::default()
    };
    let style = ProgressStyle::with_template("Importing {bar:40} {human_pos} of {human_len}")?;
    let bar = ProgressBar::new(groups.iter().map(|(_, targets)| targets.len() as u64).sum())
        .with_style(style);
    let done = call(common, async |mut admin| {
        let (messages, stream) = tokio::sync::mpsc::channel(2);
        let (first, groups, bar) = (first.clone(), groups.clone(), bar.clone());
        tokio::task::spawn_blocking(move || {
            [first]
                .into_iter()
                .chain(requests(&groups, &bar))
                .try_for_each(|request| messages.blocking_send(request).ok())
        });
        admin.import_bans(tokio_stream::wrappers::ReceiverStream::new(stream)).await
    });
    let done = done.await;
    bar.finish_and_clear();
    let done = done?;

    let mut summary = format!(
        "{} {}; {} already there",
        if flags.dry_run { "Would add" } else { "Added" },
        count(done.added, "ban", "bans"),
        done.unchanged
    );
    for (number, what) in [
        (done.removed, "removed"),
        (done.ended, "already ended"),
        (done.held_back, "held back"),
        (reading.unreadable.count as u64, "unreadable"),
    ] {
        summary += &if number > 0 { format!("; {number} {what}") } else { String::new() };
    }
    let mut text = if flags.dry_run {
        Text::default()
    } else {
        Text::done(&summary, done.enforcement.as_ref())
    };
    if flags.dry_run {
        text.line(format!("{summary}. Nothing was changed."));
    }
    text.line(format!("{name} was read as {format}."));
    if let Some((soonest, timed)) = timed(&groups) {
        let timed = count(timed as u64, "ban ends", "bans end");
        text.line(format!("{timed} when the list says, the first at {}.", rfc3339(soonest.0)));
    }
    if done.held_back > 0 {
        text.line(format!("Held back, as private or reserved networks or trusted proxies: {}. --include-private keeps them.", done.held_back_targets.join(", ")));
    }
    let mut report = serde_json::to_value(&done)?;
    (report["unreadable"], report["skipped"]) =
        (serde_json::to_value(&reading.unreadable)?, serde_json::to_value(&reading.skipped)?);
    report["format"] = serde_json::to_value(format)?;
    text.print(common, &report)?;
    require_enforced(done.enforcement.as_ref())
}

/// The soonest end among the entries that have one of their own, and how many do.
fn timed(groups: &[(Label, Table<()>)]) -> Option<(Expiry, usize)> {
    let timed = groups.iter().filter_map(|(label, targets)| {
        Some((label.expires.filter(|&end| end != Expiry::NEVER)?, targets.len()))
    });
    timed.reduce(|(soonest, all), (end, more)| (soonest.min(end), all + more))
}

fn load(flags: &Import) -> io::Result<Vec<u8>> {
    if flags.file.as_os_str() == "-" {
        lists::load(io::stdin(), 0)
    } else {
        lists::load_file(&flags.file)
    }
}

fn remark(name: &str, remarks: &Remarks, prefix: &str) -> io::Result<()> {
    let mut text: String = remarks
        .lines
        .iter()
        .map(|(line, cause)| tame(&format!("{name}: line {line}: {prefix}{cause}")) + "\n")
        .collect();
    if remarks.count > remarks.lines.len() {
        text += &format!("{name}: and {} more such lines\n", remarks.count - remarks.lines.len());
    }
    io::stderr().write_all(text.as_bytes())
}

fn requests(
    groups: &[(Label, Table<()>)],
    bar: &ProgressBar,
) -> impl Iterator<Item = pb::ImportRequest> {
    let pieces = groups.iter().flat_map(|(label, targets)| {
        targets.iter().batching(|targets| {
            let targets = targets
                .take(TARGETS_A_MESSAGE)
                .map(|(target, ())| target.to_string())
                .collect_vec();
            let expires_at = match label.expires {
                None => String::new(),
                Some(Expiry::NEVER) => "never".to_owned(),
                Some(Expiry(unix_ms)) => rfc3339(unix_ms),
            };
            (!targets.is_empty()).then(|| pb::ImportGroup {
                targets,
                reason: label.reason.clone(),
                expires_at,
            })
        })
    });
    bar.set_position(0);
    pieces.batching(move |pieces| {
        let mut size = 0;
        let fits = |piece: &pb::ImportGroup| {
            size += piece.targets.len();
            size < TARGETS_A_MESSAGE
        };
        let groups = pieces.take(GROUPS_A_MESSAGE).take_while_inclusive(fits).collect_vec();
        bar.inc(size as u64);
        (!groups.is_empty()).then(|| pb::ImportRequest { groups, ..Default::default() })
    })
}
