//! Runs Sidegate beside its peers, and prints tables in Markdown. `tests/run --bench` starts it.
//!
//! The proxy under test has one worker on core 0. The load, the upstreams and Redis share core 1.

mod bans;
mod calls;
mod cost;
mod fleet;
mod lists;
mod peers;
mod scale;
mod sessions;
mod sets;
mod writes;

use sidegate_harness::process::allow_many_files;

use crate::peers::Bench;

type Part = (&'static str, fn(&Bench));

const PARTS: [Part; 12] = [
    ("requests", cost::requests),
    ("protocols", cost::protocols),
    ("shapes", cost::shapes),
    ("bans", bans::run),
    ("sets", sets::run),
    ("writes", writes::run),
    ("calls", calls::run),
    ("fleet", fleet::run),
    ("sessions", sessions::run),
    ("lists", lists::run),
    ("latency", scale::latency),
    ("scale", scale::run),
];

fn main() {
    allow_many_files();
    let wanted: Vec<_> = std::env::args().skip(1).filter(|part| part != "--bench").collect();
    let names = PARTS.map(|(name, _)| name);
    assert!(wanted.iter().all(|part| names.contains(&part.as_str())), "the parts are {names:?}");
    let bench = Bench::start();
    PARTS
        .iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|part| part == name))
        .for_each(|(_, run)| run(&bench));
}

/// A number from the environment, for a quicker or a larger run.
fn setting(name: &str, default: u32) -> u32 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent).div_ceil(100) - 1]
}

fn table(title: &str, header: &[&str]) {
    println!("\n{title}\n\n| {} |\n|{}", header.join(" | "), "---|".repeat(header.len()));
}
