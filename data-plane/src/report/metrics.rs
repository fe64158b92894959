//! The sidecar's Prometheus metrics. What every request counts is kept per worker, and added up when it is scraped.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use http::StatusCode;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::{MetricType, counter::Counter, family::Family},
    registry::Registry,
};

use strum::VariantNames;

#[derive(Clone, Copy, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Decision {
    Forwarded,
    WouldRefuse,
    Banned,
    Limited,
    Invalid,
    NotReady,
    Failed,
    NoSession,
    Denied,
}

#[derive(Clone, Copy)]
pub enum Handover {
    Moved,
    Failed,
}

impl Decision {
    /// By the policy, as opposed to a failure.
    pub fn is_refusal(self) -> bool {
        matches!(self, Self::Banned | Self::Limited | Self::NoSession | Self::Denied)
    }

    pub fn name(self) -> &'static str {
        Self::VARIANTS[self as usize]
    }
}

#[derive(Clone, Copy, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Bound {
    HeaderSize,
    HeaderTimeout,
    ClientTimeout,
    BodySize,
    Http2Resets,
    Http2Uploads,
    Connections,
    ConnectionsPerAddress,
    RequestsPerAddress,
    UpstreamConnections,
    FileDescriptors,
    LimitKeys,
    UsageReport,
    AccessLog,
    #[strum(serialize = "session_lookups")]
    SessionLookUps,
    SessionReport,
    OwedLogouts,
    TrafficReport,
}

const CLASSES: [&str; 5] = ["1xx", "2xx", "3xx", "4xx", "5xx"];
const LATENCY_MICROS: [u64; 12] = [
    500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 1_000_000, 5_000_000,
    30_000_000,
];

/// Written by one worker only, so adding needs no locked instruction.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct Counts {
    decisions: [AtomicU64; Decision::VARIANTS.len()],
    classes: [AtomicU64; CLASSES.len()],
    latencies: [AtomicU64; LATENCY_MICROS.len() + 1],
    latency_micros: AtomicU64,
}

fn add(count: &AtomicU64, amount: u64) {
    count.store(count.load(Relaxed).wrapping_add(amount), Relaxed);
}

impl Counts {
    pub fn decided(&self, decision: Decision) {
        add(&self.decisions[decision as usize], 1);
    }

    pub fn upstream_answered(&self, status: StatusCode, latency: Duration) {
        let micros = latency.as_micros() as u64;
        add(&self.classes[usize::from(status.as_u16() / 100).clamp(1, 5) - 1], 1);
        add(&self.latencies[LATENCY_MICROS.partition_point(|&edge| edge < micros)], 1);
        add(&self.latency_micros, micros);
    }
}

#[derive(Debug)]
struct Totals(Vec<Arc<Counts>>);

impl Totals {
    fn sum(&self, count: impl Fn(&Counts) -> &AtomicU64) -> u64 {
        self.0.iter().map(|counts| count(counts).load(Relaxed)).sum()
    }
}

impl Collector for Totals {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut counters =
            |name, help, label, values: &[&str], counts: fn(&Counts) -> &[AtomicU64]| {
                let mut family =
                    encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
                values.iter().enumerate().try_for_each(|(index, value)| {
                    let total = self.sum(|worker| &counts(worker)[index]);
                    family
                        .encode_family(&[(label, *value)])?
                        .encode_counter::<NoLabelSet, _, u64>(&total, None)
                })
            };
        counters(
            "requests",
            "Requests, by what was decided.",
            "decision",
            Decision::VARIANTS,
            |counts| &counts.decisions,
        )?;
        counters(
            "upstream_responses",
            "Answers of upstreams, by class of status.",
            "class",
            &CLASSES,
            |counts| &counts.classes,
        )?;

        let edges = LATENCY_MICROS.iter().map(|&edge| edge as f64 / 1e6).chain([f64::INFINITY]);
        let buckets: Vec<_> = edges
            .enumerate()
            .map(|(index, edge)| (edge, self.sum(|counts| &counts.latencies[index])))
            .collect();
        let seconds = self.sum(|counts| &counts.latency_micros) as f64 / 1e6;
        let count = buckets.iter().map(|bucket| bucket.1).sum();
        let help = "From a request's header to the header of the upstream's answer.";
        encoder
            .encode_descriptor("upstream_latency_seconds", help, None, MetricType::Histogram)?
            .encode_histogram::<NoLabelSet>(seconds, count, &buckets, None)
    }
}

#[derive(Default)]
pub struct Metrics {
    pub workers: Vec<Arc<Counts>>,
    pub streams_ended: Counter,
    pub connections_dropped: Counter,
    pub upstream_failures: Counter,
    pub connected: AtomicBool,
    /// When the snapshot was last known to be current.
    pub confirmed_ms: AtomicU64,
    bounds: [Counter; Bound::VARIANTS.len()],
    handovers: [Counter; 2],
    limits: Family<[(&'static str, String); 1], Counter>,
}

impl Metrics {
    pub fn new(workers: usize) -> Self {
        Self { workers: (0..workers).map(|_| Arc::default()).collect(), ..Self::default() }
    }

    pub fn bound(&self, bound: Bound) -> &Counter {
        &self.bounds[bound as usize]
    }

    pub fn bound_reached(&self, bound: Bound) {
        self.bound(bound).inc();
    }

    pub fn handover(&self, outcome: Handover) {
        self.handovers[outcome as usize].inc();
    }

    pub fn limit_exceeded(&self, limit: &str) -> Counter {
        self.limits.get_or_create(&[("limit", limit.to_owned())]).clone()
    }

    /// Every counter, for one scrape.
    pub fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("sidegate");
        registry.register_collector(Box::new(Totals(self.workers.clone())));
        registry.register(
            "limit_exceeded",
            "Requests over each limit, dry runs included",
            self.limits.clone(),
        );
        registry.register(
            "streams_ended",
            "Requests and tunnels that were open when their client was banned",
            self.streams_ended.clone(),
        );
        registry.register(
            "connections_dropped",
            "Connections of banned clients that were closed unread",
            self.connections_dropped.clone(),
        );
        registry.register(
            "upstream_failures",
            "Attempts that an upstream did not answer",
            self.upstream_failures.clone(),
        );
        let labelled = |label, names: &[&'static str], counts: &[Counter]| {
            let family = Family::<[(&str, &str); 1], Counter>::default();
            names.iter().zip(counts).for_each(|(name, count)| {
                _ = family.get_or_create(&[(label, name)]).inc_by(count.get())
            });
            family
        };
        registry.register(
            "bound_reached",
            "Times that a bound was reached",
            labelled("bound", Bound::VARIANTS, &self.bounds),
        );
        registry.register(
            "handovers",
            "Sessions handed over to another upstream",
            labelled("outcome", &["moved", "failed"], &self.handovers),
        );

        registry
    }
}
