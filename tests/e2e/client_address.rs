//! Whose request it is, and what the upstream is told about that.

use sidegate_harness::http::Connection;

use crate::setup::Site;

#[test]
fn an_untrusted_peer_cannot_say_who_it_is() {
    let site = Site::new("");
    site.control.ok("ban add 192.0.2.1 127.0.0.8");
    let forged = [
        "X-Forwarded-For: 192.0.2.1",
        "Forwarded: for=192.0.2.1",
        "X-Real-IP: 192.0.2.1",
        "X_Forwarded_For: 192.0.2.1",
        "X-Forwarded-Proto: forged",
        "X-Forwarded-Host: forged",
        "X-Forwarded-Port: forged",
        "X-Sidegate-User: forged",
        "x_SIDEGATE.user: forged",
    ];
    assert_eq!(Connection::from("127.0.0.9", site.sidecar.address).get("/", &forged).status(), 200);
    let seen = site.app.last();
    assert!(
        !format!("{seen:?}").contains("192.0.2.1") && !format!("{seen:?}").contains("forged"),
        "{seen:?}"
    );
    let told = ["x-forwarded-for", "x-real-ip", "x-forwarded-proto", "x-forwarded-host"]
        .map(|name| seen.all(name).concat());
    assert_eq!(told, ["127.0.0.9", "127.0.0.9", "http", "shop.example"]);
    assert_eq!(
        Connection::from("127.0.0.8", site.sidecar.address).get_for("192.0.2.2", "/").status(),
        403
    );
    site.control.await_status("127.0.0.9 sends X-Forwarded-For but is not trusted");
}

#[test]
fn a_trusted_peer_is_believed_only_as_far_as_it_knows() {
    let site = Site::new("");
    let client_of = |lines: &[&str]| {
        let headers: Vec<_> = lines.iter().map(|line| format!("X-Forwarded-For: {line}")).collect();
        site.sidecar.connect().get("/", &headers.iter().map(String::as_str).collect::<Vec<_>>());
        site.app.last().header("x-forwarded-for").unwrap().to_owned()
    };
    assert_eq!(client_of(&["203.0.113.9, 192.0.2.1"]), "192.0.2.1, 127.0.0.1");
    assert_eq!(client_of(&["203.0.113.9", "192.0.2.1"]), "192.0.2.1, 127.0.0.1");
    assert_eq!(
        client_of(&["203.0.113.9, 192.0.2.1", "127.0.0.1"]),
        "192.0.2.1, 127.0.0.1, 127.0.0.1"
    );
    assert_eq!(client_of(&["192.0.2.1:5050"]), "192.0.2.1, 127.0.0.1");
    assert_eq!(client_of(&["[2001:db8::1]:443"]), "2001:db8::1, 127.0.0.1");
    assert_eq!(client_of(&["::ffff:192.0.2.1"]), "192.0.2.1, 127.0.0.1");
    assert_eq!(client_of(&["unknown, 192.0.2.1"]), "192.0.2.1, 127.0.0.1");
    assert_eq!(client_of(&["203.0.113.9, unknown"]), "127.0.0.1");

    site.control.ok("ban add 192.0.2.1");
    assert_eq!(
        site.statuses(["203.0.113.9, 192.0.2.1:5050", "192.0.2.1, 203.0.113.9"]),
        [403, 200]
    );
    site.sidecar.connect().get(
        "/",
        &["X-Forwarded-Proto: https", "X-Forwarded-Host: www.example", "X-Sidegate-User: root"],
    );
    let seen = site.app.last();
    assert_eq!(
        ["x-forwarded-proto", "x-forwarded-host", "x-sidegate-user"].map(|name| seen.header(name)),
        [Some("https"), Some("www.example"), None]
    );
}

#[test]
fn the_proxy_protocol_is_read_from_trusted_peers_only() {
    let site = Site::new("proxy_protocol = true");
    site.control.ok("ban add 192.0.2.66");
    let v1 = |source: &str| format!("PROXY TCP4 {source} 192.0.2.200 5050 80\r\n");
    let v2 = [
        b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x10",
        &[192, 0, 2, 2, 192, 0, 2, 200, 0, 1, 0, 80, 4, 0, 1, 0][..],
    ]
    .concat();
    let local = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0".to_vec();
    let unix = [&b"\r\n\r\n\0\r\nQUIT\n\x21\x31\0\xd8"[..], &[b'a'; 216]].concat();
    let unspecified = b"\r\n\r\n\0\r\nQUIT\n\x21\0\0\0".to_vec();
    let v6 = b"PROXY TCP6 2001:db8::1 2001:db8::2 5050 80\r\n".to_vec();
    for (header, client) in [
        (v1("192.0.2.1").into_bytes(), "192.0.2.1"),
        (v2, "192.0.2.2"),
        (v6, "2001:db8::1"),
        (local, "127.0.0.1"),
        (b"PROXY UNKNOWN\r\n".to_vec(), "127.0.0.1"),
        (b"PROXY UNKNOWN 192.0.2.66 192.0.2.200 5050 80\r\n".to_vec(), "127.0.0.1"),
        (unix, "127.0.0.1"),
        (unspecified, "127.0.0.1"),
    ] {
        let mut connection = site.sidecar.connect();
        header.chunks(7).for_each(|piece| _ = connection.write(piece));
        assert_eq!(
            (connection.get("/", &[]).status(), site.app.last().header("x-forwarded-for")),
            (200, Some(client))
        );
    }
    assert_eq!(
        site.sidecar.connect().write(v1("192.0.2.66")).get_for("192.0.2.1", "/").status(),
        403
    );
    assert!(
        site.sidecar.connect().try_send("GET / HTTP/1.1\r\nHost: shop.example\r\n\r\n").is_err()
    );
    assert_eq!(
        Connection::from("127.0.0.9", site.sidecar.address)
            .write(v1("192.0.2.1"))
            .get("/", &[])
            .status(),
        400
    );
    assert_eq!(Connection::from("127.0.0.9", site.sidecar.address).get("/", &[]).status(), 200);
}
