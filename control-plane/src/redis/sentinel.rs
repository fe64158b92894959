//! Asks the Sentinels where the primary is. One that was cut off from the others may be wrong, so they vote.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use itertools::Itertools;
use redis::IntoConnectionInfo;

use super::link::{Link, plain, timeouts};

type Address = (String, u16);

async fn ask(link: &Link, url: &str, name: &str) -> Result<Address> {
    let info = url.into_connection_info()?;
    let place = info.addr().to_string();
    let client = link.client(info)?;
    let question = async {
        let mut sentinel = client.get_multiplexed_async_connection_with_config(&timeouts()).await?;
        redis::cmd("SENTINEL")
            .arg("get-master-addr-by-name")
            .arg(name)
            .query_async(&mut sentinel)
            .await
    };
    let answer: Option<Address> =
        question.await.map_err(|error| anyhow!("the Sentinel at {place}: {}", plain(&error)))?;
    answer.with_context(|| {
        format!("the Sentinel at {place} knows no primary named {name:?}, which is the host in redis.url")
    })
}

/// The address that most of those who answer name, or several in a tie.
pub async fn most_named(link: &Link, urls: &[String], name: &str) -> Result<Vec<Address>> {
    let mut answers: FuturesUnordered<_> = urls.iter().map(|url| ask(link, url, name)).collect();
    let mut votes = BTreeMap::<Address, usize>::new();
    let mut failures = Vec::new();
    while votes.values().all(|count| count * 2 <= urls.len()) {
        match answers.next().await {
            Some(Ok(address)) => *votes.entry(address).or_default() += 1,
            Some(Err(error)) => failures.push(format!("{error:#}")),
            None => break,
        }
    }
    ensure!(!votes.is_empty(), failures.into_iter().min().unwrap_or_default());
    Ok(votes
        .into_iter()
        .max_set_by_key(|(_, count)| *count)
        .into_iter()
        .map(|(address, _)| address)
        .collect())
}
