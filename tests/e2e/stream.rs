//! The stream of versions from the control plane to the sidecars, and the snapshot on disk.

use std::{fs, process::Command, sync::atomic::Ordering::SeqCst};

use sidegate_harness::{
    fleet::{Node, control, shop, sidecar},
    grpc::{self, RUNTIME, StreamClients, ipv6_addresses},
    process::{Signal, allow_many_files, free_address, output, wrapped},
    relay::Relay,
    wait::{eventually, throughout},
};
use sidegate_proto as pb;

use crate::setup::{Site, meanwhile, steady_client};

fn behind_relay(control: &Node) -> (Relay, Node) {
    let relay = Relay::to(control.address);
    let sidecar = Node::sidecar_with(&format!("http://{}", relay.address), &[]).ready();
    (relay, sidecar)
}

#[test]
fn a_delta_and_a_snapshot_far_above_the_message_limit_arrive_whole() {
    let site = Site::new("");
    let targets = ipv6_addresses(700_000);
    assert_eq!(
        grpc::replace_list(&mut site.control.admin(), "big", &targets)
            .unwrap()
            .enforcement
            .unwrap()
            .enforced,
        1
    );
    assert_eq!(site.control.metric("sidegate_control_snapshots_sent_total"), 1.0);
    let newcomer = sidecar(&site.control);
    assert!(site.control.metric("sidegate_control_update_bytes_sent_total") > 2.0 * 11e6);
    for sidecar in [&site.sidecar, &newcomer] {
        assert_eq!(
            (sidecar.metric("sidegate_bans"), sidecar.status_for(&targets[699_999])),
            (700_000.0, 403)
        );
    }

    let before = site.control.metric("sidegate_control_update_bytes_sent_total");
    site.control.run("ban add 192.0.2.1").expect(0, "In force on 2 sidecars");
    assert!(site.control.metric("sidegate_control_update_bytes_sent_total") - before < 2.0 * 100.0);
}

#[test]
fn a_stream_that_is_cut_in_mid_snapshot_leaves_the_old_one_in_force() {
    let site = Site::new("");
    grpc::replace_list(&mut site.control.admin(), "feed", &["192.0.2.1".to_owned()]).unwrap();
    let (relay, sidecar) = behind_relay(&site.control);
    relay.set_byte_limit(300_000);
    let targets = ipv6_addresses(60_000);
    let mut admin = site.control.admin();
    let replacing =
        std::thread::spawn(move || grpc::replace_list(&mut admin, "feed", &ipv6_addresses(60_000)));
    eventually("several downloads were cut", || {
        assert_eq!([sidecar.status_for("192.0.2.1"), sidecar.status_for(&targets[0])], [403, 200]);
        relay.server.accepted() > 3
    });
    relay.set_byte_limit(usize::MAX);
    assert_eq!(replacing.join().unwrap().unwrap().enforcement.unwrap().enforced, 2);
    assert_eq!([sidecar.status_for("192.0.2.1"), sidecar.status_for(&targets[0])], [200, 403]);
}

#[test]
fn a_connection_that_goes_silent_is_noticed_at_both_ends() {
    let control = control(&shop(&[free_address()], ""));
    let (relay, sidecar) = behind_relay(&control);
    throughout(5.0, "heartbeats keep a quiet stream open", || relay.server.accepted() == 1);
    relay.set_silent(true);
    control.await_status("not connected");
    eventually("the sidecar notices", || sidecar.metric("sidegate_control_connected") == 0.0);
    relay.set_silent(false);
    control.run("ban add 192.0.2.1 --timeout 30s").expect(0, "In force on 1 sidecar");
}

#[test]
fn sidecars_follow_a_restart_but_not_a_fresh_store_until_it_is_accepted() {
    let mut site = Site::new("");
    site.control.ok("ban add 192.0.2.1");
    site.control.restart();
    site.control.await_status("current");
    assert_eq!(site.control.metric("sidegate_control_snapshots_sent_total"), 0.0);

    site.control.process.kill();
    let fresh = Node::control(&shop(&[site.app.address], ""), site.control.address, &[]).ready();
    let status = fresh.await_status("sidegate accept-store");
    fresh.run("ban add 192.0.2.2 --timeout 1s").expect(3, "accept-store");
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [403, 200]);
    let command = status.split("`sidegate ").nth(1).unwrap().split('`').next().unwrap();
    fresh.run(&format!("{command} --timeout 30s")).expect(0, "In force on 1 sidecar");
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [200, 403]);
}

#[test]
fn a_store_from_a_backup_takes_an_epoch_above_the_sidecars() {
    let mut site = Site::new("");
    let (store, backup) = (site.control.path("control/store.redb"), site.control.path("backup"));
    site.control.stop();
    fs::copy(&store, &backup).unwrap();
    for _ in 0..3 {
        site.control.restart();
        site.control.await_status("current");
    }
    let epoch = site.sidecar.metric("sidegate_snapshot_epoch");
    site.control.stop();
    fs::copy(&backup, &store).unwrap();
    site.control.restart();
    site.control.await_status("current");
    assert!(site.sidecar.metric("sidegate_snapshot_epoch") > epoch);
}

#[test]
fn a_sidecar_cannot_use_up_the_epochs() {
    let site = Site::new("");
    let version = site.control.json("status")["version"].clone();
    let store = version["store"].as_str().unwrap().to_owned();
    let held = pb::Version { store, epoch: u64::MAX, sequence: 1 };
    let hello = pb::Hello { name: "odd".into(), version: Some(held), ..Default::default() };
    let (_reports, mut notices) =
        RUNTIME.block_on(grpc::greet(&site.control.url(), hello)).unwrap();
    let refusal = RUNTIME.block_on(notices.message()).unwrap_err();
    assert!(refusal.message().contains("delete the sidecar's snapshot"), "{refusal}");
    throughout(1.5, "the epoch stays", || {
        site.control.json("status")["version"]["epoch"] == version["epoch"]
    });
}

#[test]
fn a_thousand_sidecars_that_reconnect_at_once_all_converge_in_bounded_memory() {
    allow_many_files();
    let mut control = control(&shop(&[free_address()], ""));
    grpc::replace_list(&mut control.admin(), "feed", &ipv6_addresses(60_000)).unwrap();
    let clients = StreamClients::start(&control.url(), 1000);
    eventually("all have the snapshot", || clients.synced.load(SeqCst) == 1000);
    control.process.kill();
    eventually("all are cut off", || clients.synced.load(SeqCst) == 0);
    control.restart();
    eventually("all have it again", || clients.synced.load(SeqCst) == 1000);
    control.run("ban add 192.0.2.1 --timeout 60s").expect(0, "In force on 1000 sidecars");
    // A copy of the snapshot for each would be a gigabyte.
    assert!(control.process.memory("VmHWM") < 400.0, "{} MB", control.process.memory("VmHWM"));
}

#[test]
fn a_frozen_sidecar_is_named_and_the_others_enforce() {
    let mut site = Site::new("");
    let mut frozen = sidecar(&site.control);
    site.control.ok("ban add 192.0.2.9");
    frozen.process.signal(Signal::STOP);
    assert!(
        site.control.run("ban add 192.0.2.1").expect(3, &frozen.name()).contains("1 of 2 sidecars")
    );

    // It stays on the roster long after its stream has timed out, and across a restart.
    site.control.await_status("not connected");
    site.control.restart();
    site.control.await_status("current");
    site.control.run("ban add 192.0.2.2").expect(3, &format!("{}: not connected", frozen.name()));
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [403, 403]);

    frozen.process.signal(Signal::CONT);
    site.control.run("ban add 192.0.2.3 --timeout 30s").expect(0, "In force on 2 sidecars");
    frozen.stop();
    site.control.run("ban add 192.0.2.4").expect(0, "In force on 1 sidecar");
    site.sidecar.stop();
    site.control.run("ban add 192.0.2.5").expect(0, "warning: there is no sidecar");
}

#[test]
fn a_damaged_snapshot_is_reported_and_never_read_as_an_empty_list() {
    let mut site = Site::new("");
    site.control.ok("ban add 192.0.2.1");
    site.sidecar.restart();
    site.control.ok("ban add 192.0.2.2 --timeout 30s");
    site.control.stop();
    let whole = fs::read(site.sidecar.snapshot_file()).unwrap();
    let mut corrupt = whole.clone();
    corrupt[40] ^= 1;
    for (content, expected) in
        [(&whole[..whole.len() - 3], 403), (&whole[..50], 503), (&corrupt, 503), (&[], 503)]
    {
        site.sidecar.process.kill();
        fs::write(site.sidecar.snapshot_file(), content).unwrap();
        fs::remove_file(site.sidecar.path("log")).unwrap();
        site.sidecar.restart();
        assert_eq!(
            (site.statuses(["192.0.2.1"]), site.sidecar.is_ready()),
            ([expected], expected == 403)
        );
        assert!(site.sidecar.process.log().contains("the stored snapshot is damaged"));
    }
    site.control.restart();
    site.sidecar.await_ready();
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2", "192.0.2.3"]), [403, 403, 200]);
}

#[test]
fn with_its_disk_full_a_sidecar_says_so_and_goes_on_enforcing() {
    let site = Site::new("");
    let cramped = Node::sidecar(&site.control.url(), |command, folder| {
        let mount = format!("mount -t tmpfs -o size=64k none {} && exec \"$@\"", folder.display());
        wrapped(&["unshare", "--map-root-user", "--mount", "sh", "-c", &mount, "sh"], &command)
    });
    let targets = ipv6_addresses(20_000);
    site.control.ok("ban add 192.0.2.1");
    cramped.await_ready();
    meanwhile(
        1,
        || steady_client(cramped.address, "192.0.2.1", 403),
        || {
            assert_eq!(
                grpc::replace_list(&mut site.control.admin(), "feed", &targets)
                    .unwrap()
                    .enforcement
                    .unwrap()
                    .enforced,
                2
            );
            site.control.await_status("No space left on device");
        },
    );
    assert_eq!(cramped.status_for(&targets[19_999]), 403);
    site.control.run("ban add 192.0.2.2").expect(0, "cannot write to disk");
    grpc::replace_list(&mut site.control.admin(), "feed", &[]).unwrap();
    eventually("it can write again", || cramped.metric("sidegate_problems") == 0.0);
}

#[test]
fn a_store_that_was_being_created_at_a_crash_is_created_again() {
    let mut control = control(&shop(&[free_address()], ""));
    control.stop();
    fs::remove_file(control.path("control/store.redb")).unwrap();
    fs::write(control.path("control/store.new"), [0; 4096]).unwrap();
    control.restart();
    control.await_ready();
    control.run("ban add 192.0.2.1").expect(0, "Added 1 ban");
    assert!(!control.path("control/store.new").exists());
}

#[test]
fn a_damaged_store_is_refused_rather_than_read_as_empty() {
    let mut site = Site::new("");
    site.control.ok("ban add 192.0.2.1");
    site.control.stop();
    let store = site.control.path("control/store.redb");
    let whole = fs::read(&store).unwrap();
    for damaged in [&whole[..whole.len() / 2], &whole[100..]] {
        fs::write(&store, damaged).unwrap();
        sidegate_harness::fleet::Outcome::of(&mut wrapped(
            &["timeout", "20"],
            &site.control.command,
        ))
        .expect(1, "cannot open the store");
    }
}

#[test]
fn a_policy_that_a_sidecar_cannot_use_holds_up_no_ban() {
    let site = Site::new("");
    site.control.write_config("[services.shop]\nupstreams = [\"https://127.0.0.1:1\"]\nupstream_tls = { ca_file = \"/nonexistent.pem\" }");
    site.control.await_status("/nonexistent.pem");
    site.control.run("ban add 192.0.2.1").expect(0, "In force on 1 sidecar");
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [403, 200]);
}

#[test]
fn a_sidecar_refuses_a_policy_that_makes_it_its_own_upstream() {
    let site = Site::new("");
    for host in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "0.0.0.0"] {
        let port = site.sidecar.address.port();
        site.control.write_config(&format!("[services.shop]\nupstreams = ['{host}:{port}']"));
        site.control.await_status("would forward to itself");
        assert_eq!(site.statuses(["192.0.2.1"]), [200]);
        site.reconfigure("");
    }
}

#[test]
fn a_ban_overtakes_a_large_update_and_outlasts_a_restart_without_it() {
    let mut site = Site::new("");
    site.control.run("ban add 192.0.2.9 --timeout 60s").expect(0, "In force on 1 sidecar");
    // The sidecar's next whole snapshot never reaches the disk, as nobody reads this pipe.
    output(Command::new("mkfifo").arg(site.sidecar.snapshot_file().with_extension("new")));
    let targets = ipv6_addresses(60_000);
    fs::write(site.control.path("big"), targets.join("\n")).unwrap();
    site.control.ok(&format!("ban import {} --no-wait", site.control.path("big").display()));
    site.control.run("ban add 192.0.2.1 --timeout 60s").expect(0, "In force on 1 sidecar");
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);
    // This one is in force only with the import, so it must not be reported before that is.
    site.control.run(&format!("ban add {} --timeout 200ms", targets[0])).expect(3, "");

    site.control.process.kill();
    site.sidecar.restart();
    assert_eq!(site.statuses(["192.0.2.1", &targets[1]]), [403, 200]);
    fs::remove_file(site.sidecar.snapshot_file().with_extension("new")).unwrap();
    site.control.restart();
    site.control.await_ready();
    site.control.run("ban remove 192.0.2.1 --timeout 30s").expect(0, "In force on 1 sidecar");
    site.control.process.kill();
    site.sidecar.restart();
    assert_eq!(site.statuses(["192.0.2.1", &targets[1]]), [200, 403]);
}

#[test]
fn a_list_that_is_swapped_for_another_travels_as_a_snapshot() {
    let site = Site::new("");
    let lists = [0..20_000, 1..20_001, 50_000..70_000].map(grpc::addresses);
    let snapshots = lists.each_ref().map(|list| {
        grpc::replace_list(&mut site.control.admin(), "feed", list).unwrap();
        site.control.metric("sidegate_control_snapshots_sent_total")
    });
    assert_eq!(snapshots, [1.0, 1.0, 2.0]);
    assert_eq!(site.statuses([&lists[1][0], &lists[2][0]]), [200, 403]);
}
