//! `ban export`. Each form imports again.

use std::io::{self, BufWriter, Write};

use anyhow::{Result, anyhow};
use sidegate_lists::looks_like_formula;
use sidegate_proto::{self as pb, connect::describe};
use sidegate_shared::target::Target;

use crate::{
    client::call,
    flags::{Common, ExportFormat},
};

const IPSET_START: &str = "create sidegate hash:net family inet maxelem 33554432\ncreate sidegate6 hash:net family inet6 maxelem 33554432\n";

pub async fn run(common: &Common, format: ExportFormat) -> Result<()> {
    let format = if common.json { ExportFormat::Json } else { format };
    let mut pages =
        call(common, async |mut admin| admin.export_bans(pb::ExportRequest {}).await).await?;
    let (mut out, mut separator) = (BufWriter::with_capacity(1 << 16, io::stdout()), "\n");
    let (start, end) = match format {
        // With the mark, spreadsheets read it as UTF-8.
        ExportFormat::Csv => ("\u{feff}target,reason,expires_at\n", ""),
        ExportFormat::Json => ("[", "\n]\n"),
        ExportFormat::Ipset => (IPSET_START, ""),
        ExportFormat::Plain | ExportFormat::Nginx => ("", ""),
    };
    out.write_all(start.as_bytes())?;
    while let Some(page) = pages
        .message()
        .await
        .map_err(|status| anyhow!("the export is incomplete: {}", describe(&status)))?
    {
        match format {
            ExportFormat::Csv => out.write_all(&csv_rows(&page.bans)?)?,
            ExportFormat::Json => {
                for ban in &page.bans {
                    write!(
                        out,
                        "{}{}",
                        std::mem::replace(&mut separator, ",\n"),
                        serde_json::to_string(ban)?
                    )?;
                }
            }
            _ => page
                .bans
                .iter()
                .try_for_each(|ban| write_networks(&mut out, format, &ban.target))?,
        }
    }
    out.write_all(end.as_bytes())?;
    Ok(out.flush()?)
}

fn csv_rows(bans: &[pb::ExportedBan]) -> Result<Vec<u8>> {
    let mut rows = csv::Writer::from_writer(Vec::new());
    for ban in bans {
        let guard = if looks_like_formula(&ban.reason) { "'" } else { "" };
        rows.write_record([&ban.target, &format!("{guard}{}", ban.reason), &ban.expires_at])?;
    }
    Ok(rows.into_inner()?)
}

/// These forms have no ranges.
fn write_networks(out: &mut impl Write, format: ExportFormat, target: &str) -> Result<()> {
    if target.contains('-') {
        return target
            .parse::<Target>()?
            .networks()
            .try_for_each(|network| write_networks(out, format, &network.to_string()));
    }
    Ok(match format {
        ExportFormat::Nginx => writeln!(out, "deny {target};"),
        ExportFormat::Ipset => {
            writeln!(out, "add sidegate{} {target}", if target.contains(':') { "6" } else { "" })
        }
        _ => writeln!(out, "{target}"),
    }?)
}
