//! Timeouts for all of a worker's connections and requests, on one coarse timer.
//!
//! Setting an alarm writes a number: no clock is read and no timer wheel is touched.
//! The same round ends the requests of clients that were banned meanwhile.

use std::{
    cell::{Cell, RefCell},
    net::IpAddr,
    pin::pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use slab::Slab;
use tokio::{sync::Notify, task};

/// An alarm rings up to this much late, and never early.
pub const TICK: Duration = Duration::from_millis(50);
const OFF: u32 = u32::MAX;

#[derive(Default)]
pub struct Alarms {
    slots: RefCell<Slab<Slot>>,
    /// Tasks to end at their next poll.
    doomed: RefCell<Vec<task::Id>>,
    ticking: Cell<bool>,
    first_added: Notify,
}

struct Slot {
    ticks_left: u32,
    /// Ends the task instead of ringing, for when nothing would poll the alarm.
    fatal: bool,
    /// Taken when it is found to be banned.
    client: Option<IpAddr>,
    /// The answer has begun, so a ban can only cut it off.
    ends_on_ban: bool,
    owner: Option<(task::Id, Waker)>,
}

pub struct Alarm {
    alarms: Rc<Alarms>,
    key: usize,
}

impl Alarms {
    /// With a client, it also watches for a ban of that client.
    pub fn add(self: &Rc<Self>, client: Option<IpAddr>) -> Alarm {
        if !self.ticking.replace(true) {
            self.first_added.notify_one();
        }
        let key = self.slots.borrow_mut().insert(Slot {
            ticks_left: OFF,
            fatal: false,
            client,
            ends_on_ban: false,
            owner: None,
        });
        Alarm { alarms: self.clone(), key }
    }

    /// Sleeps for one tick, and for as long as there are no alarms.
    pub async fn next_tick(&self) {
        if self.slots.borrow().is_empty() {
            self.ticking.set(false);
            self.first_added.notified().await;
        }
        tokio::time::sleep(TICK).await;
    }

    /// Counts every alarm down, and returns the number of requests that it ended for a ban.
    pub fn tick(&self, is_banned: impl Fn(IpAddr) -> bool) -> u64 {
        let mut banned_count = 0;
        for (_, slot) in self.slots.borrow_mut().iter_mut() {
            let rings = slot.ticks_left == 1;
            if slot.ticks_left != OFF {
                slot.ticks_left = slot.ticks_left.saturating_sub(1);
            }
            let banned = slot.client.take_if(|client| is_banned(*client)).is_some();
            banned_count += u64::from(banned);
            if let Some((task, waker)) = slot.owner.as_ref().filter(|_| rings || banned) {
                if (banned && slot.ends_on_ban) || (rings && slot.fatal) {
                    self.doomed.borrow_mut().push(*task);
                }
                waker.wake_by_ref();
            }
        }
        banned_count
    }

    /// Runs a task's work until it is done, or until one of its alarms ends it.
    pub async fn guard(self: Rc<Self>, work: impl Future) {
        let mut work = pin!(work);
        std::future::poll_fn(|cx| {
            let doomed = !self.doomed.borrow().is_empty()
                && self.doomed.borrow_mut().extract_if(.., |id| *id == task::id()).count() > 0;
            if doomed { Poll::Ready(()) } else { work.as_mut().poll(cx).map(drop) }
        })
        .await;
    }
}

impl Alarm {
    fn with_slot<T>(&self, work: impl FnOnce(&mut Slot) -> T) -> T {
        work(&mut self.alarms.slots.borrow_mut()[self.key])
    }

    fn arm(&self, after: Duration, fatal: bool) {
        let millis = after.as_secs().saturating_mul(1000) + u64::from(after.subsec_millis());
        let ticks = (millis.div_ceil(TICK.as_millis() as u64) + 1).min(u64::from(OFF)) as u32;
        self.with_slot(|slot| (slot.ticks_left, slot.fatal) = (ticks, fatal));
    }

    pub fn set(&self, after: Duration) {
        self.arm(after, false);
    }

    pub fn set_fatal(&self, after: Duration) {
        self.arm(after, true);
    }

    pub fn clear(&self) {
        self.with_slot(|slot| slot.ticks_left = OFF);
    }

    /// From now on a ban ends the task that polled the alarm.
    pub fn end_on_ban(&self) {
        self.with_slot(|slot| slot.ends_on_ban = true);
    }

    /// Ready once it has rung, until it is set again.
    pub fn poll(&self, cx: &Context<'_>) -> Poll<()> {
        self.poll_for(cx, |slot| slot.ticks_left == 0)
    }

    /// Ready once its client is banned.
    pub fn poll_ban(&self, cx: &Context<'_>) -> Poll<()> {
        self.poll_for(cx, |slot| slot.client.is_none())
    }

    /// Only one task may poll an alarm.
    fn poll_for(&self, cx: &Context<'_>, is_ready: impl FnOnce(&Slot) -> bool) -> Poll<()> {
        self.with_slot(|slot| {
            slot.owner.get_or_insert_with(|| (task::id(), cx.waker().clone()));
            if is_ready(slot) { Poll::Ready(()) } else { Poll::Pending }
        })
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.alarms.slots.borrow_mut().remove(self.key);
    }
}
