//! Keeps the scans and look-ups of all sets together under a tenth of Redis's time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// Of Redis's time. It is below a tenth, since a burst may spend ahead.
const SHARE: f64 = 0.08;

/// The kinds of work. All of it is charged to `Scan`, so scans get what the others leave.
#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Scan,
    /// Asking about the busiest clients at a change. It may take a quarter.
    Busiest,
    /// Asking about other clients. It may take half.
    Others,
}

/// One set's share: half of the whole is split evenly among the sets and half by what their scans cost,
/// so a large busy set never keeps a small one waiting.
pub struct Budget {
    /// What each set's last scan cost.
    costs: Arc<Mutex<Vec<Duration>>>,
    index: usize,
    /// For each kind of work.
    paid_off: [Instant; 3],
}

impl Budget {
    pub fn split(sets: usize) -> impl Iterator<Item = Self> {
        let costs = Arc::new(Mutex::new(vec![Duration::from_millis(1); sets]));
        (0..sets).map(move |index| Self {
            costs: costs.clone(),
            index,
            paid_off: [Instant::now(); 3],
        })
    }

    pub fn sets(&self) -> u32 {
        self.costs.lock().len() as u32
    }

    /// The time that it takes to earn a cost.
    pub fn price(&self, work: Work, cost: Duration) -> Duration {
        let costs = self.costs.lock();
        let of_set =
            0.5 / costs.len() as f64 + 0.5 * costs[self.index].div_duration_f64(costs.iter().sum());
        let of_work = match work {
            Work::Scan => 1.0,
            Work::Busiest => 0.25,
            Work::Others => 0.5,
        };
        cost.div_f64(SHARE * of_set * of_work)
    }

    pub fn charge(&mut self, work: Work, cost: Duration) {
        for work in [work].into_iter().chain((work != Work::Scan).then_some(Work::Scan)) {
            let paid_off = self.paid_off[work as usize].max(Instant::now());
            self.paid_off[work as usize] = paid_off + self.price(work, cost);
        }
    }

    pub fn scan_cost(&self) -> Duration {
        self.costs.lock()[self.index]
    }

    pub fn set_scan_cost(&self, cost: Duration) {
        self.costs.lock()[self.index] = cost.max(Duration::from_micros(1));
    }

    /// Whether work may start, with up to `credit` of earlier work not yet paid off.
    pub fn allows(&self, work: Work, credit: Duration) -> bool {
        self.paid_off[work as usize] <= Instant::now() + self.price(work, credit)
    }
}
