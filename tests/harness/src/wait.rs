//! Waiting for conditions.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

/// Only bounds a test that is failing anyway.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        sleep((started.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}

/// For what must not happen: checks again and again for a stated time.
#[track_caller]
pub fn throughout(seconds: f64, what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while started.elapsed().as_secs_f64() < seconds {
        assert!(condition(), "after {:?} it no longer held that {what}", started.elapsed());
        sleep(Duration::from_millis(10));
    }
}
