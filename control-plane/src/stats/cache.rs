//! Hits and misses for each scene and day, gathered in memory and added to Redis hashes once a second.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use jiff::{Timestamp, ToSpan};
use parking_lot::Mutex;
use redis::{FromRedisValue, ToRedisArgs};
use sidegate_proto as pb;
use sidegate_shared::{
    policy::{NAME_RULE, is_name},
    problems::Problem,
};
use tonic::Status;

use crate::{
    config::StatsConfig,
    metrics::{Bound, Metrics},
    redis::link::Link,
};

const MAX_SCENES: usize = 1000;
const MAX_COUNT: u64 = 1 << 40;

/// A scene, a day, "hit" or "miss", and the percentage that was sampled, in hundredths.
type Slot = (String, String, &'static str, u32);

pub struct Scenes {
    metrics: Arc<Metrics>,
    known: Mutex<HashSet<String>>,
    unwritten: Mutex<BTreeMap<Slot, u64>>,
}

fn key(scene: &str, what: &str) -> String {
    format!("stat:{{{scene}}}:{what}")
}

impl Scenes {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { metrics, known: Mutex::default(), unwritten: Mutex::default() }
    }

    pub fn admit(&self, link: &Link, scene: &str) -> Result<(), Status> {
        if !is_name(scene) {
            return Err(Status::invalid_argument(format!(
                "scene {:?}: {NAME_RULE}",
                scene.chars().take(70).collect::<String>()
            )));
        }
        let mut known = self.known.lock();
        if known.len() >= MAX_SCENES && !known.contains(scene) {
            self.metrics.bound_reached(Bound::Scenes);
            return Err(Status::resource_exhausted(format!(
                "there can be at most {MAX_SCENES} scenes; remove those that are out of use from the Redis set {}",
                link.own_key("scenes")
            )));
        }
        known.insert(scene.to_owned());
        Ok(())
    }

    pub fn count(
        &self,
        link: &Link,
        settings: &StatsConfig,
        scene: &str,
        hits: u64,
        misses: u64,
    ) -> Result<(), Status> {
        self.admit(link, scene)?;
        let day = settings.time_zone.0.to_datetime(Timestamp::now()).strftime("%Y%m%d").to_string();
        for (what, count) in [("hit", hits), ("miss", misses)] {
            // Rounded up or down at random, so that small batches add up to the right share.
            let sampled = (count.min(MAX_COUNT) as f64 * settings.sample_percent / 100.0
                + fastrand::f64()) as u64;
            if sampled > 0 {
                let slot = (
                    scene.to_owned(),
                    day.clone(),
                    what,
                    (settings.sample_percent * 100.0).round() as u32,
                );
                *self.unwritten.lock().entry(slot).or_default() += sampled;
            }
        }
        Ok(())
    }

    /// The bound is on the scenes in Redis, whichever control plane put them there.
    async fn recall(&self, link: &Link) -> Result<()> {
        let key = link.own_key("scenes");
        if link.query::<usize>(redis::cmd("SCARD").arg(&key)).await? != self.known.lock().len() {
            let mut known: HashSet<String> = link.query(redis::cmd("SMEMBERS").arg(&key)).await?;
            known.extend(self.unwritten.lock().keys().map(|(scene, ..)| scene.clone()));
            *self.known.lock() = known;
        }
        Ok(())
    }

    pub(super) async fn keep_written(&self, link: &Link, problem: Problem) {
        for round in 0..=u64::MAX {
            if round % 5 == 0 {
                // A failure matters only once there is something to write, and is reported then.
                let _ = self.recall(link).await;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
            problem.track("cannot write cache statistics", self.write(link).await);
        }
    }

    /// What fails is kept for the next time. A key that cannot be written holds up no other.
    pub async fn write(&self, link: &Link) -> Result<()> {
        let slots = self.unwritten.lock().clone();
        let mut outcome = Ok(());
        for (slot, count) in slots {
            let (scene, day, what, sample) = &slot;
            link.query::<()>(redis::cmd("SADD").arg(link.own_key("scenes")).arg(scene)).await?;
            let add = async {
                if *sample < 10_000 {
                    let percent = f64::from(*sample) / 100.0;
                    query::<()>(link, "HSET", key(scene, "sample"), (day, percent)).await?;
                }
                query::<()>(link, "HINCRBY", key(scene, what), (day, count)).await
            };
            if let Err(error) = add.await {
                outcome = Err(error);
                continue;
            }
            let mut unwritten = self.unwritten.lock();
            let left = unwritten.remove(&slot).unwrap_or(0).saturating_sub(count);
            unwritten.extend((left > 0).then_some((slot, left)));
        }
        outcome
    }
}

/// These keys are not under Sidegate's prefix, so an error names them.
async fn query<T: FromRedisValue>(
    link: &Link,
    command: &str,
    key: String,
    more: impl ToRedisArgs,
) -> Result<T> {
    link.query(redis::cmd(command).arg(&key).arg(more))
        .await
        .with_context(|| format!("the key {key}"))
}

pub async fn report(
    link: &Link,
    settings: &StatsConfig,
    request: &pb::CacheStatsRequest,
) -> Result<pb::CacheStatsResponse> {
    let zone = &settings.time_zone.0;
    let today = zone.to_datetime(Timestamp::now()).date();
    let count = if request.days == 0 { 7 } else { request.days.min(366) };
    let days: Vec<_> = today.series(-1.day()).take(count as usize).collect();
    let fields: Vec<_> = days.iter().map(|day| day.strftime("%Y%m%d").to_string()).collect();
    let scenes: BTreeSet<String> = match request.scene.as_str() {
        "" => link.query(redis::cmd("SMEMBERS").arg(link.own_key("scenes"))).await?,
        scene => [scene.to_owned()].into(),
    };
    let of_scene = async |scene: String| {
        let read =
            async |what| query::<Vec<Option<f64>>>(link, "HMGET", key(&scene, what), &fields).await;
        let (hits, misses, samples) = tokio::try_join!(read("hit"), read("miss"), read("sample"))?;
        let rows = itertools::izip!(&days, hits, misses, samples)
            .filter(|(_, hits, misses, _)| hits.or(*misses).is_some());
        let rows = rows.map(|(day, hits, misses, sample)| {
            let hits = hits.unwrap_or(0.0);
            let misses = misses.unwrap_or(0.0);
            let hit_rate = hits / (hits + misses).max(1.0);
            pb::CacheDay {
                scene: scene.clone(),
                day: day.to_string(),
                hits: hits as u64,
                misses: misses as u64,
                hit_rate,
                sample_percent: sample.unwrap_or(100.0),
            }
        });
        anyhow::Ok(rows.collect::<Vec<_>>())
    };
    let rows = futures_util::future::try_join_all(scenes.into_iter().map(of_scene)).await?;
    Ok(pb::CacheStatsResponse { days: rows.concat() })
}
