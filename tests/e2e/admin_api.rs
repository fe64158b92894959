//! The gRPC admin API, called without the CLI.

use std::process::Command;

use sidegate_harness::{
    fleet::{ADMIN_TOKEN, Outcome},
    grpc::{self, RUNTIME},
    wait::throughout,
};
use sidegate_proto as pb;
use tokio_stream::StreamExt;

use crate::setup::Site;

#[test]
fn pages_and_filters_list_each_entry_once() {
    let site = Site::new("");
    let mut admin = site.control.admin();
    let members: Vec<_> = (0..=255).map(|host| format!("192.0.2.{host}")).collect();
    grpc::replace_list(&mut admin, "feed", &members).unwrap();
    site.control.ok("ban add 192.0.2.6 192.0.2.7 192.0.0.0/16 2001:db8::1 --reason Scraping");
    let mut list = |filter: pb::ListRequest| {
        let (mut found, mut page_token) = (Vec::new(), String::new());
        loop {
            let page = RUNTIME
                .block_on(admin.list_bans(pb::ListRequest {
                    page_size: 2,
                    page_token,
                    ..filter.clone()
                }))
                .unwrap()
                .into_inner();
            found.extend(
                page.entries.into_iter().map(|entry| format!("{} {}", entry.target, entry.source)),
            );
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return found;
            }
        }
    };
    assert_eq!(list(pb::ListRequest::default()).len(), 260);
    assert_eq!(
        list(pb::ListRequest { source: "list:feed".into(), ..Default::default() }).len(),
        256
    );
    assert_eq!(list(pb::ListRequest { reason: "scrap".into(), ..Default::default() }).len(), 4);
    assert_eq!(
        list(pb::ListRequest { target: "192.0.2.6/31".into(), ..Default::default() }),
        [
            "192.0.0.0/16 manual",
            "192.0.2.6 manual",
            "192.0.2.6 list:feed",
            "192.0.2.7 manual",
            "192.0.2.7 list:feed"
        ]
    );
    site.control.run("ban list --limit 3").expect(0, "more than these 3");
}

#[test]
fn an_import_that_is_bad_or_abandoned_changes_nothing() {
    let site = Site::new("");
    let mut admin = site.control.admin();
    grpc::replace_list(&mut admin, "feed", &["192.0.2.1".to_owned()]).unwrap();
    let error =
        grpc::replace_list(&mut admin, "feed", &["192.0.2.2".to_owned(), "oops".to_owned()])
            .unwrap_err();
    assert!(error.message().starts_with("target 2: \"oops\""), "{error}");

    // A sender that dies, with a connection of its own so that all of it goes.
    let first = pb::ImportRequest {
        list: "feed".into(),
        replace: true,
        targets: vec!["192.0.2.3".into()],
        ..Default::default()
    };
    let relay = sidegate_harness::relay::Relay::to(site.control.address);
    let mut doomed = grpc::admin(&format!("http://{}", relay.address), ADMIN_TOKEN);
    let endless = tokio_stream::once(first.clone()).chain(tokio_stream::pending());
    RUNTIME.spawn(async move { doomed.import_bans(endless).await });
    throughout(0.5, "the list is unchanged", || site.control.ok("ban export") == "192.0.2.1\n");
    drop(relay);

    // A sender that cancels the call.
    RUNTIME.block_on(async {
        let socket = tokio::net::TcpStream::connect(site.control.address).await.unwrap();
        let (sender, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        let request =
            http::Request::post(format!("{}/sidegate.v1.Admin/ImportBans", site.control.url()));
        let request = request
            .header("content-type", "application/grpc")
            .header("authorization", format!("Bearer {ADMIN_TOKEN}"));
        let (_answer, mut body) =
            sender.ready().await.unwrap().send_request(request.body(()).unwrap(), false).unwrap();
        let message = prost::Message::encode_to_vec(&first);
        body.send_data(
            [&[0, 0, 0, 0, message.len() as u8], message.as_slice()].concat().into(),
            false,
        )
        .unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        body.send_reset(h2::Reason::CANCEL);
    });
    throughout(1.0, "the list is unchanged", || site.control.ok("ban export") == "192.0.2.1\n");
}

#[test]
fn a_change_that_did_not_wait_can_be_awaited() {
    let site = Site::new("");
    let mut admin = site.control.admin();
    let request = pb::AddRequest {
        wait: Some(pb::Wait { skip: true, ..Default::default() }),
        ..grpc::ban_request("192.0.2.1")
    };
    let stored =
        RUNTIME.block_on(admin.add_bans(request)).unwrap().into_inner().enforcement.unwrap();
    assert!(!stored.waited);
    let awaited = RUNTIME
        .block_on(
            admin
                .await_version(pb::AwaitRequest { version: stored.version, timeout: "30s".into() }),
        )
        .unwrap();
    assert_eq!((awaited.get_ref().enforced, site.statuses(["192.0.2.1"])), (1, [403]));
}

#[test]
#[ignore = "needs grpcurl, which Debian does not package; tests/run includes it when it can"]
fn grpcurl_finds_the_api_by_reflection() {
    let site = Site::new("");
    let grpcurl = |data: &str, method: &str| {
        let token = format!("authorization: Bearer {ADMIN_TOKEN}");
        Outcome::of(Command::new("grpcurl").args([
            "-plaintext",
            "-H",
            &token,
            "-d",
            data,
            &site.control.address.to_string(),
            method,
        ]))
    };
    grpcurl("{}", "list").expect(0, "sidegate.v1.Admin");
    grpcurl("{}", "grpc.health.v1.Health/Check").expect(0, "\"SERVING\"");
    grpcurl(r#"{"targets": ["192.0.2.1"], "duration": "1h"}"#, "sidegate.v1.Admin/AddBans")
        .expect(0, "\"enforced\": 1");
    grpcurl(
        r#"{"list": "a", "targets": ["192.0.2.2"]} {"targets": ["192.0.2.3"]}"#,
        "sidegate.v1.Admin/ImportBans",
    )
    .expect(0, "\"added\": \"2\"");
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.3"]), [403, 403]);
}

#[test]
fn a_json_body_past_its_limit_is_refused_with_the_limit() {
    let site = Site::new("");
    let (file, url) = (site.control.path("body"), site.control.url());
    std::fs::write(&file, " ".repeat(3 << 20)).unwrap();
    let token = sidegate_harness::fleet::ADMIN_TOKEN;
    crate::setup::curl(&format!(
        "--oauth2-bearer {token} -w %{{http_code}} --data-binary @{} {url}/api/v1/bans",
        file.display()
    ))
    .expect(0, "2 MB: send the targets in parts, or use `sidegate ban import`\"}\n413");
}
