//! A ban belongs to the token that wrote it.

use std::fs;

use sidegate_harness::fleet::{Outcome, cli, shop};

use crate::setup::Site;

/// A site with the ban-only tokens `jail` and `shop`.
fn site() -> Site {
    let site = Site::new("");
    let tokens = ["jail", "shop"].map(|name| {
        fs::write(site.control.path(name), name).unwrap();
        format!("[[tokens]]\nname = '{name}'\nrole = 'ban-only'\nfile = '{name}'\n")
    });
    site.reconfigure(&format!("balance = 'round_robin'\n{}", tokens.concat()));
    site
}

fn by(site: &Site, token: &str, line: &str) -> Outcome {
    let mut command = cli(&site.control.url());
    command.env("SIDEGATE_ADMIN_TOKEN", token).current_dir(site.control.path(""));
    Outcome::of(command.args(line.split(' ')))
}

/// The author and the reason of each ban of an address.
fn bans(site: &Site, address: &str) -> Vec<String> {
    let why = site.control.json(&format!("why {address}"));
    let text =
        |ban: &serde_json::Value| format!("{} {}", ban["author"], ban["reason"]).replace('"', "");
    why["bans"].as_array().unwrap().iter().map(text).collect()
}

#[test]
fn one_tokens_ban_import_and_unban_leave_anothers_ban_alone() {
    let mut site = site();
    site.control.ok("ban add 192.0.2.1 192.0.2.2 --for 1d --reason fraud");
    fs::write(site.control.path("list"), "192.0.2.2\n").unwrap();
    by(&site, "jail", "ban add 192.0.2.1 --for 10m --reason ssh").expect(0, "Added 1 ban");
    by(&site, "jail", "ban import list --reason list").expect(0, "Added 1 ban");
    site.control.restart();
    site.control.await_ready();
    assert_eq!(bans(&site, "192.0.2.1"), ["admin fraud", "jail ssh"]);
    assert_eq!(bans(&site, "192.0.2.2"), ["admin fraud", "jail list"]);
    assert_eq!(site.control.json("status")["sources"][0]["entries"], 4);

    by(&site, "shop", "ban remove 192.0.2.1").expect(0, "Removed 0 bans");
    by(&site, "jail", "ban remove 192.0.2.1").expect(0, "Still covered by");
    assert_eq!(bans(&site, "192.0.2.1"), ["admin fraud"]);
    assert_eq!(site.statuses(["192.0.2.1"]), [403]);

    site.control.ok("ban remove 192.0.2.1 192.0.2.2");
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [200, 200]);
    by(&site, "jail", "ban add 192.0.2.2").expect(0, "Added 1 ban");
    assert_eq!(site.statuses(["192.0.2.2"]), [403]);
}

#[test]
fn a_named_list_is_its_writers_and_an_admin_can_replace_any() {
    let site = site();
    fs::write(site.control.path("one"), "192.0.2.1\n").unwrap();
    fs::write(site.control.path("two"), "192.0.2.2\n").unwrap();
    by(&site, "jail", "ban import one --replace ssh").expect(0, "Added 1 ban");
    by(&site, "shop", "ban import two --replace ssh").expect(1, "belongs to token \"jail\"");
    by(&site, "shop", "ban remove 192.0.2.1").expect(0, "Removed 0 bans");
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [403, 200]);

    let replace = format!("ban import {} --replace ssh", site.control.path("two").display());
    site.control.run(&replace).expect(0, "1 removed");
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [200, 403]);
    by(&site, "jail", "ban import one --replace ssh").expect(0, "Added 1 ban");
    assert_eq!(site.statuses(["192.0.2.1", "192.0.2.2"]), [403, 403]);
}

#[test]
fn pages_of_bans_miss_no_writers_record() {
    let site = site();
    for token in ["jail", "shop"] {
        by(&site, token, "ban add 192.0.2.1 192.0.2.2").expect(0, "Added 2 bans");
    }
    let mut request = sidegate_proto::ListRequest {
        page_size: 1,
        source: "manual".to_owned(),
        ..Default::default()
    };
    let mut authors = Vec::new();
    while authors.is_empty() || !request.page_token.is_empty() {
        let page = sidegate_harness::grpc::RUNTIME
            .block_on(site.control.admin().list_bans(request.clone()));
        let page = page.unwrap().into_inner();
        authors.push(page.entries[0].author.clone());
        request.page_token = page.next_page_token;
    }
    assert_eq!(authors, ["jail", "shop", "jail", "shop"]);
}

#[test]
fn a_ban_only_token_cannot_go_by_an_admins_name() {
    let site = site();
    let token = "[[tokens]]\nname = 'admin'\nrole = 'ban-only'\nfile = 'jail'\n";
    site.control.write_config(&shop(&[site.app.address], token));
    site.control.await_status("both called \"admin\"");
}
