//! Steady traffic and a stream of bans and unbans, while a seeded series of faults strikes.
//!
//! `FAULT_SEED` chooses the series, and `FAULT_ROUNDS` how often each kind of fault comes.

mod history;
mod rig;

use std::{
    net::SocketAddr,
    sync::{
        Mutex,
        atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use fastrand::Rng;
use sidegate_harness::{
    fleet::ADMIN_TOKEN,
    grpc::{self, RUNTIME},
    http::{Connection, request},
};
use sidegate_proto as pb;

use self::{
    history::{Change, History, Probe, Said},
    rig::{Fault, LISTED, Rig, SIDECARS},
};
use crate::setup::meanwhile;

const NEVER_BANNED: &str = "192.0.2.2";
const WRITERS: usize = 4;

fn new_history() -> Mutex<History> {
    let now = Instant::now();
    let listed = Change {
        client: LISTED.to_owned(),
        banned: true,
        began: now,
        ended: now,
        said: Said::Enforced,
    };
    let mut history = History::default();
    history.add(listed);
    Mutex::new(history)
}

/// One attempt, with no retry, so that the history has every call that could take effect.
fn change(history: &Mutex<History>, url: &str, client: &str, banned: bool) -> Said {
    let mut admin = grpc::admin(url, ADMIN_TOKEN);
    let (targets, wait) =
        (vec![client.to_owned()], Some(pb::Wait { skip: false, timeout: "300ms".to_owned() }));
    let call = async {
        match banned {
            true => {
                admin
                    .add_bans(pb::AddRequest { targets, wait, ..Default::default() })
                    .await
                    .ok()?
                    .into_inner()
                    .enforcement
            }
            false => {
                admin
                    .remove_bans(pb::RemoveRequest { targets, wait, ..Default::default() })
                    .await
                    .ok()?
                    .into_inner()
                    .enforcement
            }
        }
    };
    record(history, client, banned, Duration::from_secs(1), call)
}

fn record(
    history: &Mutex<History>,
    client: &str,
    banned: bool,
    patience: Duration,
    call: impl Future<Output = Option<pb::Enforcement>>,
) -> Said {
    let began = Instant::now();
    let said = match RUNTIME.block_on(async { tokio::time::timeout(patience, call).await }) {
        // The control plane's own word is what is checked, so a sidecar that it forgot shows up as a violation.
        Ok(Some(enforcement)) if enforcement.lagging.is_empty() => Said::Enforced,
        Ok(Some(_)) => Said::Stored,
        _ => Said::Unknown,
    };
    history.lock().unwrap().add(Change {
        client: client.to_owned(),
        banned,
        began,
        ended: Instant::now(),
        said,
    });
    said
}

/// Imports lists that are stored in several pieces, and are large enough for other bans to overtake them.
///
/// A list whose call failed may still arrive after the next. So only the filler is swapped, and a client that the history follows is added.
fn importer(history: &Mutex<History>, urls: &[String; 2]) -> impl FnMut() {
    let filler = grpc::ipv6_addresses(40_000);
    let mut round = 0;
    move || {
        round += 1;
        let replace = round % 2 == 0;
        let client = grpc::addresses((1 << 28) + round..(1 << 28) + round + 1).remove(0);
        let mut targets = filler[round as usize / 2 % 2 * 20_000..][..20_000].to_vec();
        targets.extend((!replace).then(|| client.clone()));
        let request = pb::ImportRequest {
            list: if replace { "swapped" } else { "growing" }.to_owned(),
            replace,
            include_private: true,
            duration: if replace { format!("{round}d") } else { "1h".to_owned() },
            targets,
            wait: Some(pb::Wait { skip: false, timeout: "1s".to_owned() }),
            ..Default::default()
        };
        let mut admin = grpc::admin(&urls[round as usize / 4 % 2], ADMIN_TOKEN);
        let call = async {
            admin.import_bans(tokio_stream::iter([request])).await.ok()?.into_inner().enforcement
        };
        let swaps = Mutex::default();
        record(if replace { &swaps } else { history }, &client, true, Duration::from_secs(4), call);
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn probe(
    history: &Mutex<History>,
    sidecars: &[SocketAddr],
    sidecar: usize,
    client: &str,
    settled: bool,
) {
    let (began, request) =
        (Instant::now(), request("GET", "/", &[&format!("X-Forwarded-For: {client}")], ""));
    let status = Connection::try_open(sidecars[sidecar], None)
        .and_then(|mut connection| connection.try_send(request))
        .ok()
        .map(|answer| answer.status());
    history.lock().unwrap().probes.push(Probe {
        sidecar,
        client: client.to_owned(),
        began,
        ended: Instant::now(),
        status,
        settled,
    });
}

fn probe_everything(history: &Mutex<History>, rig: &Rig) {
    let clients: std::collections::BTreeSet<_> =
        history.lock().unwrap().changes.iter().map(|change| change.client.clone()).collect();
    for client in clients {
        (0..SIDECARS).for_each(|sidecar| probe(history, &rig.addresses(), sidecar, &client, true));
    }
}

#[test]
fn the_promises_hold_under_faults() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (seed, rounds): (u64, u64) = (setting("FAULT_SEED", 1), setting("FAULT_ROUNDS", 1));
    let (mut rig, history) = (Rig::start(), &new_history());
    let (sidecars, urls) =
        (&rig.addresses(), &rig.controls.each_ref().map(|control| control.url()));

    let writers = AtomicU32::new(0);
    let operator = || {
        // Each has clients of its own, so that the history has one order for each client.
        let writer = writers.fetch_add(1, SeqCst);
        let mut random = Rng::with_seed(seed + 100 * u64::from(writer));
        let mut banned = Vec::new();
        let mut next = writer << 20;
        move || {
            let url = &urls[random.usize(..2)];
            // A client whose ban had an unknown outcome is left alone, since that call may still arrive.
            if !banned.is_empty() && random.u8(..3) == 0 {
                let client: String = banned.swap_remove(random.usize(..banned.len()));
                change(history, url, &client, false);
            } else {
                next += 1;
                banned.extend(
                    grpc::addresses(next..next + 1)
                        .into_iter()
                        .filter(|client| change(history, url, client, true) != Said::Unknown),
                );
            }
            std::thread::sleep(Duration::from_millis(random.u64(..120)));
        }
    };
    let visitors = AtomicUsize::new(0);
    let visitor = || {
        let sidecar = visitors.fetch_add(1, SeqCst);
        let mut random = Rng::with_seed(seed + 1 + sidecar as u64);
        move || {
            let recent = {
                let changes = &history.lock().unwrap().changes;
                changes[changes.len() - 1 - random.usize(..changes.len().min(40))].client.clone()
            };
            probe(
                history,
                sidecars,
                sidecar,
                random.choice([LISTED, NEVER_BANNED, &recent, &recent, &recent]).unwrap(),
                false,
            );
            std::thread::sleep(Duration::from_millis(10));
        }
    };
    let evidence = || {
        let history = history.lock().unwrap();
        let enforced = history.changes.iter().filter(|change| change.said == Said::Enforced);
        let decisive = history.probes.iter().filter(|probe| history.required(probe).is_some());
        (enforced.count(), decisive.count())
    };
    let is_enough = |(enforced, decisive)| enforced > 20 && decisive > 1000;
    let mut random = Rng::with_seed(seed);
    let mut inflict_faults = || {
        // A slow machine gets less done in a round, and so runs more of them.
        for _ in (0..rounds + 4).take_while(|&round| round < rounds || !is_enough(evidence())) {
            let mut faults = <Fault as strum::VariantArray>::VARIANTS.to_vec();
            random.shuffle(&mut faults);
            for fault in faults {
                let (sidecar, lasting) =
                    (random.usize(..SIDECARS), Duration::from_millis(random.u64(500..6000)));
                println!("{:?} {fault:?} for {lasting:?}, sidecar {sidecar}", Instant::now());
                let outage = rig.inflict(fault, sidecar, lasting);
                history.lock().unwrap().outages.extend(outage);
                std::thread::sleep(Duration::from_millis(random.u64(500..2000)));
            }
        }
    };
    let importer = || importer(history, urls);
    meanwhile(WRITERS, operator, || {
        meanwhile(1, importer, || meanwhile(SIDECARS, visitor, &mut inflict_faults));
    });
    rig.converge();
    probe_everything(history, &rig);

    let (enforced, decisive) = evidence();
    let history = history.lock().unwrap();
    let violations = history.violations();
    assert!(
        violations.is_empty(),
        "seed {seed}: {} violations, such as {:#?}",
        violations.len(),
        &violations[..violations.len().min(5)]
    );
    println!(
        "{} changes, {enforced} of them enforced at once; {} requests, {decisive} with one right answer",
        history.changes.len(),
        history.probes.len()
    );
    assert!(is_enough((enforced, decisive)), "the run did too little to show anything");
}

#[test]
fn the_checker_catches_a_sidecar_that_steps_back() {
    let (mut rig, history) = (Rig::start(), &new_history());
    let url = rig.controls[0].url();
    let until_enforced =
        |client, banned| while change(history, &url, client, banned) != Said::Enforced {};
    until_enforced("192.0.2.3", true);
    let old = std::fs::read(rig.sidecars[0].snapshot_file()).unwrap();
    until_enforced("192.0.2.3", false);
    until_enforced("192.0.2.4", true);
    probe_everything(history, &rig);
    assert_eq!(history.lock().unwrap().violations(), [""; 0]);

    // The planted fault: a sidecar comes back with an older snapshot, and with no control plane to correct it.
    rig.control_links[0].iter().for_each(|link| link.set_silent(true));
    rig.sidecars[0].process.kill();
    std::fs::write(rig.sidecars[0].snapshot_file(), old).unwrap();
    rig.sidecars[0].restart();
    rig.sidecars[1].process.kill();
    probe_everything(history, &rig);
    let violations = history.lock().unwrap().violations().concat();
    for expected in ["a banned address got through", "not banned was refused", "did not serve"] {
        assert!(violations.contains(expected), "{violations}");
    }
}
