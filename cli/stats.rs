//! `stats cache` and `top`.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::Result;
use sidegate_proto as pb;

use crate::{
    client::call,
    flags::{Common, Stats},
    output::Text,
};

pub async fn cache(common: &Common, Stats::Cache { scene, days }: Stats) -> Result<()> {
    let request = pb::CacheStatsRequest { scene: scene.unwrap_or_default(), days };
    let stats =
        call(common, async |mut admin| admin.get_cache_stats(request.clone()).await).await?;
    let mut text = Text::default();
    let rows = stats.days.iter().map(|day| {
        let note = if day.sample_percent < 100.0 {
            format!("counts are a {}% sample", day.sample_percent)
        } else {
            String::new()
        };
        [
            day.scene.clone(),
            day.day.clone(),
            day.hits.to_string(),
            day.misses.to_string(),
            format!("{:.1}%", day.hit_rate * 100.0),
            note,
        ]
    });
    text.table(["SCENE", "DAY", "HITS", "MISSES", "HIT RATE", "NOTE"], rows);
    if stats.days.is_empty() {
        text.line("Nothing was counted on these days.");
    }
    text.print(common, &stats)
}

pub async fn top(common: &Common, request: pb::TrafficRequest, once: bool) -> Result<()> {
    let live = !once && !common.json && io::stdout().is_terminal();
    loop {
        let traffic =
            call(common, async |mut admin| admin.get_traffic(request.clone()).await).await?;
        let mut text = Text::default();
        let scope = if request.service.is_empty() {
            "the fleet".to_owned()
        } else {
            format!("service {}", request.service)
        };
        text.line(format!(
            "In the last {}, {scope} had {} visits and refused {}.",
            request.window, traffic.visits, traffic.refusals
        ));
        visits(&mut text, "CLIENT", &traffic.clients);
        visits(&mut text, "PATH", &traffic.paths);
        if !live {
            return text.print(common, &traffic);
        }
        io::stdout().write_all(b"\x1b[H\x1b[J")?;
        text.print(common, &traffic)?;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub fn visits(text: &mut Text, heading: &str, rows: &[pb::Visits]) {
    let row = |row: &pb::Visits| {
        [
            row.name.clone(),
            row.visits.to_string(),
            row.refusals.to_string(),
            if row.estimated { "estimate: at least this many" } else { "" }.to_owned(),
        ]
    };
    text.table([heading, "VISITS", "REFUSED", "NOTE"], rows.iter().map(row));
}
