//! One task's deadline, which is cheap to move.
//!
//! A request moves it several times, and nearly always to later. So the runtime's timer is left where
//! it is, and only when that rings early is it set again.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Instant,
};

use tokio::{
    task::coop::unconstrained,
    time::{Sleep, sleep_until},
};

/// Only one task may poll it.
#[derive(Default)]
pub struct Timer(Option<Pin<Box<Sleep>>>);

impl Timer {
    #[inline]
    pub fn poll_until(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        let deadline = deadline.into();
        let sleep = match &mut self.0 {
            Some(sleep) if sleep.deadline() <= deadline && !sleep.is_elapsed() => {
                return Poll::Pending;
            }
            Some(sleep) => {
                sleep.as_mut().reset(deadline);
                sleep
            }
            None => self.0.insert(Box::pin(sleep_until(deadline))),
        };
        // A sleep that yields for fairness does not keep the waker, and it is not polled again.
        pin!(unconstrained(sleep)).poll(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, time::Duration};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_rings_at_the_last_deadline_whether_that_moved_later_or_sooner() {
        let start = tokio::time::Instant::now();
        let at = |seconds| start.into_std() + Duration::from_secs(seconds);
        let mut timer = Timer::default();
        for (first, last) in [(1, 5), (60, 7), (8, 8)] {
            let mut deadlines = [first].into_iter().chain(std::iter::repeat(last));
            poll_fn(|cx| {
                let polls = deadlines.by_ref().take(2);
                polls.map(|seconds| timer.poll_until(cx, at(seconds))).last().unwrap()
            })
            .await;
            assert_eq!(start.elapsed().as_secs(), last);
        }
    }
}
