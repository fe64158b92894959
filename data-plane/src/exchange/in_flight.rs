//! A request's place in its client's share of the sidecar.

use std::{net::IpAddr, rc::Rc};

use crate::{decide::refusal::Refusal, worker::Worker};

pub struct InFlight {
    worker: Rc<Worker>,
    client: IpAddr,
}

impl InFlight {
    pub(super) fn begin(worker: &Rc<Worker>, client: IpAddr) -> Result<Self, Refusal<'static>> {
        let has_room = worker.sidecar.census.request_began(client, &worker.bounds());
        has_room.then(|| Self { worker: worker.clone(), client }).ok_or(Refusal::TooManyInFlight)
    }

    /// For an upstream connection that the client keeps after its request.
    pub(super) fn another(&self) -> Result<Self, Refusal<'static>> {
        Self::begin(&self.worker, self.client)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.worker.sidecar.census.request_ended(self.client);
    }
}
