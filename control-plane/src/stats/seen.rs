//! Passes every client that sidecars report on to those who ask for them.

use std::{
    net::IpAddr,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use sidegate_proto::TrafficReport;
use sidegate_shared::target::Target;

use super::traffic::address;

pub const MAX_WAITING: usize = 200_000;

/// The clients that its owner has not taken yet, with repeats.
pub type Inbox = Mutex<Vec<IpAddr>>;

#[derive(Default)]
pub struct SeenClients(Mutex<Vec<Weak<Inbox>>>);

impl SeenClients {
    /// It is filled for as long as it is held.
    pub fn inbox(&self) -> Arc<Inbox> {
        let inbox = Arc::default();
        self.0.lock().push(Arc::downgrade(&inbox));
        inbox
    }

    /// Returns false if an inbox was full.
    pub(super) fn record(&self, report: &TrafficReport) -> bool {
        let mut had_room = true;
        self.0.lock().retain(|inbox| {
            let Some(inbox) = inbox.upgrade() else { return false };
            let counted = report.clients.iter().filter_map(|count| address(&count.key));
            let others = Target::unpack_all(&report.other_clients).map_while(Result::ok);
            let mut inbox = inbox.lock();
            let room = MAX_WAITING - inbox.len();
            inbox.extend(counted.chain(others.map(Target::first)).take(room));
            had_room &= inbox.len() < MAX_WAITING;
            true
        });
        had_room
    }
}
