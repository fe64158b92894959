//! `stats cache`.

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
