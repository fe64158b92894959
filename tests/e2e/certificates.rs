//! Certificates and authorities that are renewed, expire, or overlap.

use std::{fs, net::TcpStream, process::Command};

use sidegate_harness::{
    certificates::{Authority, Pair},
    fleet::{Node, Outcome},
    process::{Process, free_address},
    wait::eventually,
};

use crate::setup::Site;

fn serving(site: &Site, pairs: &[&Pair]) -> Node {
    let flags = pairs.iter().flat_map(|pair| ["--tls-cert", &pair.cert, "--tls-key", &pair.key]);
    Node::sidecar_with(&site.control.url(), &flags.collect::<Vec<_>>()).ready()
}

/// What openssl says of the certificate that it is given for a name.
fn shown(node: &Node, authority: &Authority, name: &str) -> String {
    let address = node.address.to_string();
    let flags = ["s_client", "-connect", &address, "-servername", name, "-CAfile", &authority.cert];
    Outcome::of(Command::new("openssl").args(flags).stdin(std::process::Stdio::null())).text
}

#[test]
fn an_exact_name_beats_a_wildcard_and_an_expired_renewal_replaces_nothing() {
    let (site, authority) = (Site::new(""), Authority::default());
    let [wildcard, exact] =
        ["*.shop.example", "www.shop.example"].map(|name| authority.issue(name));
    let node = serving(&site, &[&wildcard, &exact]);
    let subject = |name| {
        let shown = shown(&node, &authority, name);
        assert!(shown.contains("Verify return code: 0"), "{shown}");
        shown.lines().find_map(|line| line.strip_prefix("subject=")).unwrap().replace(' ', "")
    };
    assert_eq!(subject("www.shop.example"), "CN=www.shop.example");
    assert_eq!(subject("api.shop.example"), "CN=*.shop.example");
    let expiry = |pair: &Pair| {
        node.metric(&format!("sidegate_certificate_expiry_seconds{{file=\"{}\"}}", pair.cert))
    };
    let before = [expiry(&exact), expiry(&wildcard)];

    for (offset, cause) in
        [("-3d", "www.shop.example.crt expired at"), ("+1d", "is not valid before")]
    {
        authority.issue_at("www.shop.example", offset);
        site.control.await_status(cause);
        assert_eq!(subject("www.shop.example"), "CN=www.shop.example");
    }
    // The other one's renewal is not held up.
    authority.issue_at("*.shop.example", "-1d");
    eventually("it is taken", || expiry(&wildcard) < before[1]);
    assert_eq!(expiry(&exact), before[0]);
}

#[test]
fn an_upstreams_authority_is_picked_up_when_it_appears_and_when_it_is_replaced() {
    let (origin, site) = (Site::new(""), Site::new(""));
    let [right, wrong] = [(); 2].map(|()| Authority::default());
    let upstream = serving(&origin, &[&right.issue("app")]);
    let ca = site.control.path("ca.pem");
    site.control.write_config(&format!(
        "[services.shop]\nupstreams = ['https://{}']\nupstream_tls = {{ ca_file = {ca:?} }}",
        upstream.address
    ));
    site.control.await_status("cannot use the service's policy");
    site.control.ok("ban add 127.0.0.9");

    fs::copy(&right.cert, &ca).unwrap();
    eventually("the new upstream is used", || {
        site.statuses(["192.0.2.1"]) == [200] && !origin.app.seen().is_empty()
    });
    eventually("the problem is gone", || !site.control.ok("status").contains("cannot use"));
    assert_eq!(site.sidecar.metric("sidegate_bans"), 1.0);
    fs::write(&ca, "half a file").unwrap();
    site.control.await_status("holds no PEM certificate");
    assert_eq!(site.statuses(["192.0.2.1"]), [200]);
    for (authority, status) in [(&wrong, 502), (&right, 200)] {
        fs::copy(&authority.cert, &ca).unwrap();
        eventually("the new authority decides", || site.statuses(["192.0.2.1"]) == [status]);
    }
}

#[test]
fn an_upstreams_own_certificate_in_ca_file_needs_no_chain_but_must_be_valid() {
    let (site, maker) = (Site::new(""), Authority::default());
    let [own, other, expired, early] =
        [("own", "+0"), ("other", "+0"), ("expired", "-3d"), ("early", "+1d")]
            .map(|(name, offset)| maker.self_signed(name, offset));
    let ancient = maker.issue_version_1("ancient");
    for (served, trusted, refusal) in [
        (&own, &own.cert, None),
        (&other, &own.cert, Some("invalid peer certificate")),
        (&expired, &expired.cert, Some("Expired")),
        (&early, &early.cert, Some("NotValidYet")),
        (&ancient, &maker.cert, Some("X.509 version 1")),
    ] {
        let address = free_address();
        let mut server = Command::new("openssl");
        server.args(["s_server", "-www", "-accept", &address.to_string()]);
        server.args(["-cert", &served.cert, "-key", &served.key]);
        let _server = Process::spawn(&mut server, &site.control.path("openssl.log"));
        eventually("it listens", || TcpStream::connect(address).is_ok());
        site.control.write_config(&format!(
            "[services.shop]\nupstreams = ['https://{address}']\nupstream_tls = {{ ca_file = {trusted:?} }}"
        ));
        eventually(refusal.unwrap_or("it is served"), || {
            let answer = site.sidecar.connect().get("/", &[]);
            match refusal {
                None => answer.status() == 200 && answer.text().contains("s_server"),
                Some(cause) => {
                    let log = site.sidecar.process.log();
                    let says_why =
                        |line: &str| line.contains(&address.to_string()) && line.contains(cause);
                    answer.status() == 502 && log.lines().any(says_why)
                }
            }
        });
    }
}
