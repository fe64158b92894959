//! Runs Sidegate beside its peers, and prints tables in Markdown. `tests/run --bench` starts it.
//!
//! The proxy under test has one worker on core 0. The load, the upstreams and Redis share core 1.

#![expect(clippy::unwrap_used, reason = "a failed step of the benchmark should panic")]

mod bans;
mod cost;
mod fleet;
mod peers;

use sidegate_harness::process::allow_many_files;

use crate::peers::Bench;

fn main() {
    allow_many_files();
    let parts: Vec<_> = std::env::args().skip(1).filter(|part| part != "--bench").collect();
    let known = ["requests", "protocols", "bans", "fleet"];
    assert!(parts.iter().all(|part| known.contains(&part.as_str())), "the parts are {known:?}");
    let wanted = |part: &str| parts.is_empty() || parts.iter().any(|wanted| wanted == part);

    let bench = Bench::start();
    if wanted("requests") {
        cost::requests(&bench);
    }
    if wanted("protocols") {
        cost::protocols(&bench);
    }
    if wanted("bans") {
        bans::run(&bench);
    }
    if wanted("fleet") {
        fleet::run(&bench);
    }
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

fn table(title: &str, header: &[&str]) {
    println!("\n{title}\n\n| {} |\n|{}", header.join(" | "), "---|".repeat(header.len()));
}
