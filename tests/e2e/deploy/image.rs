//! The Dockerfile, and the commands that stand in for curl and kill in its image.

use std::{fs, process::Command};

use sidegate_harness::{
    fleet::{Node, Outcome, sidegate},
    http,
    process::{Process, Signal, free_address, output},
    wait::eventually,
};

use super::{
    container::{Container, exec_form, instruction, volume},
    read, repository,
};
use crate::network::{GATEWAY, Host, in_own_network};
use crate::setup::Site;

#[test]
fn the_image_serves_with_no_arguments_and_passes_its_health_check() {
    in_own_network(|| {
        let (host, mut image) = (Host::new(), Container::sidegate());
        assert_ne!(image.user.parse::<u32>().unwrap(), 0);
        let owned =
            instruction(&format!("COPY --from=build --chown={} /state", instruction("USER")));
        image.mount(&volume(&host, "state"), &owned, true);
        let mut running = image.start(&host, &exec_form("CMD"), "log");
        eventually("it is healthy", || running.exec(&exec_form("HEALTHCHECK")).code == 0);
        assert!(http::get(host.port(8090), "/").text().contains(GATEWAY));
        running.run(&format!("sidegate ban add {GATEWAY}")).expect(0, "In force on 1 sidecar");
        assert_eq!(http::get(host.port(8090), "/").status(), 403);
        running.stop();
    });
}

#[test]
fn the_build_context_is_a_whole_workspace_for_the_images_rust() {
    let (context, ignored) = (tempfile::tempdir().unwrap(), read(".dockerignore"));
    assert!(ignored.lines().any(|line| line == "*"));
    let kept = ignored.lines().filter_map(|line| line.strip_prefix('!')).map(repository);
    output(Command::new("cp").arg("-r").args(kept).arg(context.path()));
    let mut tree = Command::new(env!("CARGO"));
    tree.args(["tree", "--locked", "--offline", "-e", "normal,build"]).current_dir(&context);
    assert!(output(&mut tree).contains("sidegate-data-plane"));
    assert!(fs::exists(context.path().join("LICENSE")).unwrap());
    let builder = concat!("FROM rust:", env!("CARGO_PKG_RUST_VERSION"), "-bookworm ");
    assert!(read("deploy/Dockerfile").contains(builder));
}

#[test]
fn a_probe_tells_ready_from_alive_and_says_why_it_fails() {
    let probe = |address: std::net::SocketAddr, flags: &[&str]| {
        let mut command = sidegate();
        Outcome::of(
            command.arg("probe").args(flags).env("SIDEGATE_OPS_LISTEN", address.to_string()),
        )
    };
    let (site, lost) =
        (Site::new(""), Node::sidecar_with(&format!("http://{}", free_address()), &[]));
    probe(site.sidecar.ops, &[]).expect(0, "ready");
    probe(([0, 0, 0, 0], site.control.ops.port()).into(), &[]).expect(0, "ready");
    eventually("it is alive", || probe(lost.ops, &["--live"]).code == 0);
    probe(lost.ops, &[]).expect(1, "it has no snapshot yet");
    probe(site.sidecar.address, &[]).expect(1, "does not serve Sidegate's probes");
    probe(free_address(), &["--live"]).expect(1, "no answer from");
    site.sidecar.process.signal(Signal::STOP);
    probe(site.sidecar.ops, &["--live"]).expect(1, "timed out");
}

#[test]
fn stop_ends_sidegate_cleanly_and_no_other_program() {
    let stop = |id: u32| Outcome::of(sidegate().args(["stop", &id.to_string()]));
    let mut site = Site::new("");
    let mut other = Process::spawn(Command::new("sleep").arg("600"), &site.control.path("other"));
    stop(other.id()).expect(1, "not sidegate");
    stop(0).expect(2, "invalid value");
    stop(site.sidecar.process.id()).expect(0, "");
    assert!(site.sidecar.process.exit_status().success() && !other.has_exited());
    stop(i32::MAX as u32).expect(1, "there is no process");
}
