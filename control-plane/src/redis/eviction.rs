//! What Redis says about throwing keys away to make room. `INFO` may be denied, and then it says nothing.

use redis::Value;

use super::link::Link;

#[derive(Default)]
pub struct Eviction {
    /// Some node has a limit on memory, and a policy that evicts keys with no expiry.
    pub threatens: bool,
    /// The keys evicted so far, on nodes whose policy does not spare those with no expiry.
    pub count: u64,
}

pub async fn ask(link: &Link) -> Option<Eviction> {
    // A cluster answers for each of its primaries.
    let nodes = match link.query(&redis::cmd("INFO")).await.ok()? {
        Value::Map(nodes) => nodes.into_iter().map(|(_, info)| info).collect(),
        info => vec![info],
    };
    let mut eviction = Eviction::default();
    for info in nodes {
        let info: String = redis::from_redis_value(info).ok()?;
        let field = |name: &str| info.lines().find_map(|line| line.strip_prefix(name));
        let policy = field("maxmemory_policy:").unwrap_or_default();
        eviction.threatens |= policy.starts_with("allkeys") && field("maxmemory:") != Some("0");
        if !policy.starts_with("volatile") {
            eviction.count += field("evicted_keys:")?.parse::<u64>().ok()?;
        }
    }
    Some(eviction)
}
