//! Tokens, roles, TLS and the audit trail of the control plane.

use std::fs;

use sidegate_harness::{
    certificates::Authority,
    fleet::{ADMIN_TOKEN, Node, Outcome, PROXY_TOKEN, cli, control, run, shop, sidegate},
    grpc::RUNTIME,
    process::free_address,
    redis::Redis,
    wait::eventually,
};
use sidegate_proto::admin_client::AdminClient;

use crate::setup::{Site, redis_at};

fn with_token(control: &Node, token: &str, line: &str) -> Outcome {
    Outcome::of(cli(&control.url()).env("SIDEGATE_ADMIN_TOKEN", token).args(line.split(' ')))
}

#[test]
fn nothing_works_without_the_right_token_on_loopback_either() {
    let site = Site::new("");
    let anonymous = RUNTIME.block_on(async {
        AdminClient::connect(site.control.url())
            .await
            .unwrap()
            .add_bans(sidegate_harness::grpc::ban_request("192.0.2.1"))
            .await
    });
    assert_eq!(anonymous.unwrap_err().code(), tonic::Code::Unauthenticated);
    with_token(&site.control, "guess", "ban add 192.0.2.1").expect(1, "does not know this token");
    for line in ["ban add 192.0.2.1", "allow add 192.0.2.1", "ban export", "status", "audit"] {
        with_token(&site.control, PROXY_TOKEN, line).expect(1, "may not do this");
    }
    for token in ["guess", ADMIN_TOKEN] {
        let stranger = Node::sidecar_with(&site.control.url(), &["--proxy-token", token]);
        eventually("it says why it has no stream", || stranger.process.log().contains(" token"));
        assert_eq!(stranger.status_for("192.0.2.1"), 503);
        assert!(!stranger.process.log().contains(token));
    }
    assert_eq!(site.control.ok("ban export"), "");
}

#[test]
fn roles_limit_what_a_token_does_and_the_audit_trail_names_it() {
    let folder = tempfile::tempdir().unwrap();
    let token = |name: &str, role: &str| {
        fs::write(folder.path().join(name), format!("secret-of-{name}\n")).unwrap();
        format!(
            "[[tokens]]\nname = \"{name}\"\nrole = \"{role}\"\nfile = {:?}\n",
            folder.path().join(name)
        )
    };
    let mut site = Site::new(&(token("shop", "ban-only") + &token("dashboard", "read-only")));
    for (line, shop, dashboard) in [
        ("ban add 192.0.2.1 --for 1h --reason fraud", 0, 1),
        ("ban list", 0, 0),
        ("ban remove 192.0.2.1 --reason appeal", 0, 1),
        ("ban add 0.0.0.0/0 --force", 1, 1),
        ("allow add 192.0.2.1", 1, 1),
        ("upstream drain a:1", 1, 1),
        ("status", 1, 0),
        ("audit", 1, 0),
    ] {
        let [by_shop, by_dashboard] = ["secret-of-shop", "secret-of-dashboard"]
            .map(|token| with_token(&site.control, token, line));
        by_shop.expect(shop, if shop == 1 { "role" } else { "" });
        by_dashboard.expect(dashboard, if dashboard == 1 { "role" } else { "" });
    }
    site.control.restart();
    site.control.await_ready();
    let trail = site.control.json("audit");
    let row = |index: usize| {
        ["author", "action", "subject", "reason"]
            .map(|field| trail["entries"][index][field].as_str().unwrap())
    };
    assert_eq!(
        [row(0), row(1)],
        [
            ["shop", "ban remove", "192.0.2.1", "appeal"],
            ["shop", "ban add", "192.0.2.1 for 1h", "fraud"]
        ]
    );
    assert!(
        ![site.control.process.log(), site.control.ok("status --json")]
            .concat()
            .contains("secret-of")
    );
}

#[test]
fn tokens_rotate_without_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let (accepted, presented) = (folder.path().join("accepted"), folder.path().join("presented"));
    fs::write(&accepted, "old").unwrap();
    fs::write(&presented, "old").unwrap();
    let control = Node::control(
        &shop(&[free_address()], ""),
        free_address(),
        &["--proxy-token-file", accepted.to_str().unwrap()],
    )
    .ready();
    let sidecar =
        Node::sidecar_with(&control.url(), &["--proxy-token-file", presented.to_str().unwrap()])
            .ready();
    fs::write(&accepted, "new\r\nnewer\r\n").unwrap();
    eventually("the old token's stream is ended", || {
        sidecar.metric("sidegate_control_connected") == 0.0
    });
    fs::write(&presented, "\u{feff}newer\n").unwrap();
    control.run("ban add 192.0.2.1 --timeout 30s").expect(0, "In force on 1 sidecar");

    fs::write(&accepted, ADMIN_TOKEN).unwrap();
    control.await_status("need different values");
}

#[test]
fn mutual_tls_keeps_strangers_out_and_reaches_through_a_standby() {
    let (authority, redis) = (Authority::default(), Redis::start());
    let (server, client, stranger) =
        (authority.issue("control"), authority.issue("client"), Authority::default());
    let config = shop(&[free_address()], &redis_at(&redis.url()));
    let flags =
        ["--tls-cert", &server.cert, "--tls-key", &server.key, "--tls-client-ca", &authority.cert];
    let active = Node::control(&config, free_address(), &flags).ready();
    let standby = Node::control(&config, free_address(), &flags);
    let url = format!("https://{}", standby.address);
    let trust = format!("--control-ca {}", authority.cert);
    let identity = format!("{trust} --control-cert {} --control-key {}", client.cert, client.key);
    let sidecar = Node::sidecar_with(&url, &identity.split(' ').collect::<Vec<_>>()).ready();
    run(&url, &format!("ban add 192.0.2.1 {identity}")).expect(0, "In force on 1 sidecar");
    assert_eq!(sidecar.status_for("192.0.2.1"), 403);

    let forged = stranger.issue("client");
    run(&url, &format!("status {trust}")).expect(1, "cannot reach");
    run(
        &url,
        &format!("status {trust} --control-cert {} --control-key {}", forged.cert, forged.key),
    )
    .expect(1, "cannot reach");
    run(&url, &format!("status {}", identity.replace(&authority.cert, &stranger.cert)))
        .expect(1, "certificate");
    active.run("status").expect(1, "cannot reach");
    assert_eq!(
        sidegate_harness::http::get(active.ops, "/sidegate.v1.Admin/GetStatus").status(),
        404
    );
}

#[test]
fn plaintext_and_weak_tokens_are_refused_beyond_loopback() {
    let config = control(&shop(&[free_address()], "")).folder.clone();
    let start = |flags: &str| {
        // In a network namespace of its own, where no address leads anywhere.
        let mut command = sidegate();
        command
            .args(["control", "--listen", "0.0.0.0:7600", "--config"])
            .arg(config.path().join("sidegate.toml"));
        command.arg("--state-dir").arg(config.path()).args(flags.split_whitespace());
        Outcome::of(&mut sidegate_harness::process::wrapped(
            &["unshare", "--map-root-user", "--net", "timeout", "2"],
            &command,
        ))
    };
    start("").expect(1, "--behind-mesh");
    start("--behind-mesh").expect(1, "there is no admin token");
    start("--behind-mesh --admin-token short").expect(1, "16 characters");
    start(&format!("--behind-mesh --admin-token {ADMIN_TOKEN} --proxy-token {PROXY_TOKEN}"))
        .expect(124, "listens on 0.0.0.0:7600");
}
