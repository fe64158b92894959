//! Imports and exports. The formats themselves are tested beside their readers.

use std::fs;

use sidegate_harness::fleet::{Outcome, cli};

use crate::setup::Site;

fn import(site: &Site, content: &str, flags: &str) -> Outcome {
    fs::write(site.control.path("list"), content).unwrap();
    site.control
        .run(format!("ban import {} {flags}", site.control.path("list").display()).trim_end())
}

#[test]
fn an_import_is_all_or_nothing_and_says_what_it_did() {
    let site = Site::new("");
    let list = "192.0.2.1\n192.0.2.300\n10.0.0.0/8\n224.0.0.0/3\n127.0.0.1\nallow 192.0.2.5;\n198.51.100.0/24\n";
    import(&site, list, "").expect(1, "line 2: \"192.0.2.300\"");
    import(&site, list, "--skip-invalid --dry-run").expect(0, "Would add 2 bans");
    import(&site, "192.0.2.1\n64.0.0.0/4\n", "").expect(1, "--force");
    import(&site, "<html>192.0.2.1</html>", "").expect(1, "web page");
    assert_eq!(site.control.ok("ban export"), "");

    site.control.ok("ban add 192.0.2.1");
    let report = import(&site, list, "--skip-invalid --for 1h --reason feed")
        .expect(0, "Added 1 ban; 1 already there; 3 held back; 1 unreadable. In force on 1");
    assert!(
        report.contains("line 6: skipped") && report.contains("10.0.0.0/8, 127.0.0.1"),
        "{report}"
    );
    assert_eq!(site.statuses(["198.51.100.7", "10.0.0.1", "192.0.2.5"]), [403, 200, 200]);
    let entry = &site.control.json("why 198.51.100.7")["bans"][0];
    assert!(entry["reason"] == "feed" && entry["expires_at"] != "");

    import(&site, "10.0.0.0/8\n203.0.113.1\n", "--replace office --include-private")
        .expect(0, "Added 2 bans");
    import(&site, "# nothing\n", "--replace office").expect(1, "has no bans");
    fs::write(site.control.path("list"), "203.0.113.1\n").unwrap();
    Outcome::of(
        cli(&site.control.url())
            .args(["ban", "import", "-", "--replace", "office"])
            .stdin(fs::File::open(site.control.path("list")).unwrap()),
    )
    .expect(0, "1 removed");
    fs::File::create(site.control.path("list")).unwrap().set_len(2 << 30).unwrap();
    site.control
        .run(&format!("ban import {}", site.control.path("list").display()))
        .expect(1, "larger than 1 GiB");
}

#[test]
fn every_export_imports_again_unchanged() {
    let (site, fresh) = (Site::new(""), Site::new(""));
    let sheet = "\u{feff}Banned;;\r\nNo;IP address;Reason\r\n1;192.0.2.3-192.0.2.8;\"a; \"\"b\"\", 恶意\"\r\n2;2001:db8::/48;=1+1\r\n3;198.51.100.1;'=2\r\n";
    import(&site, sheet, "--for 1d").expect(0, "Added 3 bans");
    site.control.ok("ban add 203.0.113.0/24");
    let csv = site.control.ok("ban export --format csv");
    assert!(
        csv.contains(",'=1+1,")
            && site.control.json("why 2001:db8::1")["bans"][0]["reason"] == "=1+1",
        "{csv}"
    );
    for format in ["plain", "csv", "json", "nginx", "ipset"] {
        let exported = site.control.ok(&format!("ban export --format {format}"));
        import(&fresh, &exported, "--replace copy").expect(0, "In force");
        assert_eq!(fresh.control.ok(&format!("ban export --format {format}")), exported);
    }
}

#[test]
fn an_import_reports_its_format_and_asks_where_it_would_have_to_guess() {
    let site = Site::new("");
    let table = "203.0.113.5 OK\n192.0.2.7 REJECT spam\n198.51.100.0/24 554 go away\n";
    import(&site, table, "--replace mail").expect(0, "was read as postfix");
    assert_eq!(site.statuses(["192.0.2.7", "198.51.100.9", "203.0.113.5"]), [403, 403, 200]);
    import(&site, table, "--format nginx").expect(1, "2 lines cannot be read as nginx");

    let sizes = "192.0.2.8,32\n203.0.113.0,24\n";
    import(&site, sizes, "")
        .expect(1, "line 2: \"24\" could be the size of a network: give --column 1/2");
    import(&site, sizes, "--replace sizes --ignore 2").expect(0, "was read as plain");
    assert_eq!(site.statuses(["203.0.113.0", "203.0.113.9"]), [403, 200]);
    import(&site, sizes, "--replace sizes --column 1/2").expect(0, "was read as csv");
    assert_eq!(site.statuses(["203.0.113.0", "203.0.113.9"]), [403, 403]);

    import(&site, "ip,ttl\n192.0.2.19,52\n", "--dry-run")
        .expect(0, "1 ban ends when the list says");
    import(&site, "ip,expires\n192.0.2.20,forever\n192.0.2.21,2099-12-31\n", "--for 1h")
        .expect(0, "Added 2");
    let ends = |address: &str| {
        site.control.json(&format!("why {address}"))["bans"][0]["expires_at"].clone()
    };
    assert_eq!([ends("192.0.2.20"), ends("192.0.2.21")], ["", "2099-12-31T00:00:00Z"]);
}
