//! Each form, and what must never become a ban.

use itertools::Itertools;
use proptest::{prelude::*, test_runner::RngSeed};

use super::{Options, Reading, read};
use crate::time::now_ms;

const THREE: &str = "198.51.100.9 203.0.113.0/24 2001:db8:5::/48";

fn targets(reading: Reading) -> String {
    let tables = reading.groups.into_values().map(|set| set.into_table()).collect_vec();
    tables
        .iter()
        .flat_map(|table| table.iter().map(|(target, ())| target))
        .sorted()
        .dedup()
        .join(" ")
}

fn reading(text: &str) -> Reading {
    read(text.as_bytes(), &Options::default()).unwrap()
}

/// 192.0.2.0/24 appears only where it is not a ban.
const FORMS: [&str; 18] = [
    "geo $remote_addr $allowed {\n 192.0.2.0/24 1;\n}\ngeo $not_allowed {\n 198.51.100.9 1;\n 203.0.113.0/24 1;\n 2001:db8:5::/48 1;\n}\n",
    "network,prefix\n198.51.100.9,\n203.0.113.0,24.0\n2001:db8:5::,/48\n",
    "IP;Netmask\n198.51.100.9;255.255.255.255\n203.0.113.0;255.255.255.0\n2001:db8:5::/48;\n",
    "[{\"ip\": \"198.51.100.9\"}, {\"ip\": \"203.0.113.0\", \"prefix\": 24.0}, {\"network\": \"2001:db8:5::\", \"cidr\": \"48\"}]",
    "# mirror at 192.0.2.1\n198.51.100.9\n\n203.0.113.0/24  # was 192.0.2.2\n2001:DB8:5::/48",
    "Blocked visitors\nIP\n198.51.100.9\n203.0.113.0/24\n[2001:db8:5::]/48\n",
    "; Expires: Sat, 02 Jan 2027 09:00:00 GMT\n198.51.100.9/32 ; A1\n203.0.113.0/24 ; A2\n2001:db8:5::/48 ; A3\n",
    "198.51.100.9\t7\n203.0.113.0/24 2\n2001:db8:5::/48,1\n192.0.2.1 allow\n",
    "198.051.100.009 - 198.51.100.9\n203.0.113.0-203.0.113.255\n2001:db8:5::-2001:db8:5:ffff:ffff:ffff:ffff:ffff\n",
    "From\tTo\tHits\n198.51.100.9\t198.51.100.9\t3\n203.0.113.0\t203.0.113.255\t4\n2001:db8:5::\t2001:db8:5:ffff:ffff:ffff:ffff:ffff\t5\n",
    "location / {\n allow 192.0.2.1;\n deny 198.51.100.9; # 192.0.2.2\n # deny 192.0.2.3;\n deny 203.0.113.0/24; deny 2001:db8:5::/48;\n deny all;\n}\n",
    "geo $bad {\n default 0;\n 198.51.100.9 1;\n 192.0.2.1 0;\n 203.0.113.0/24 1;\n 2001:db8:5::/48 1;\n}\n",
    "<RequireAll>\nRequire ip 192.0.2.1\nRequire not ip 198.51.100.9 2001:db8:5::/48\n</RequireAll>\nOrder deny,allow\nDeny from 203.0.113\nallow from 192.0.2.2\n",
    "create bad hash:net\nadd bad 198.51.100.9 timeout 5\nadd bad 203.0.113.0/24 comment \"see 192.0.2.1\"\nadd bad 192.0.2.2 nomatch\nadd allowlist 192.0.2.3\nadd bad6 2001:db8:5::/48\n",
    "sshd, in.ftpd: 198.51.100.9 : deny\nALL:203.0.113. [2001:db8:5::]/48\nsshd: 192.0.2.1 : allow\n",
    "Export of 2 January;;;\n;;;\nNo;Client;Action;Note\n1; 198.51.100.9 ;deny;\"with 192.0.2.1; twice\"\n2;192.0.2.2;allow;\n3;203.0.113.0/24;deny;\n;;;\n4;2001:db8:5::/48;deny;x\n",
    "{\"meta\": {\"from\": \"192.0.2.1\"},\n \"trusted\": [\"192.0.2.2\"],\n \"data\": [{\"ipAddress\": \"198.51.100.9\", \"seenWith\": \"192.0.2.3\"},\n \"203.0.113.0/24\", {\"cidr\": \"2001:db8:5::/48\"}]}\n",
    "{\"ip\": \"198.51.100.9\"}\n{\"ip\": \"192.0.2.1\", \"action\": \"allow\"}\n{\"cidr\": \"203.0.113.0/24\"}\n{\"cidr\": \"2001:db8:5::/48\"}\n{\"type\": \"metadata\"}\n",
];

#[test]
fn each_form_gives_its_bans_however_it_was_saved() {
    for form in FORMS {
        let utf16: Vec<u8> =
            format!("\u{feff}{form}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [
            form.into(),
            format!("\u{feff}{}", form.replace('\n', "\r\n")).into(),
            form.replace('\n', "\r").into(),
            utf16,
        ] {
            let reading = read(&bytes, &Options::default()).unwrap();
            assert_eq!(
                (reading.unreadable.lines.clone(), targets(reading).as_str()),
                (vec![], THREE),
                "{form}"
            );
        }
    }
}

#[test]
fn unreadable_lines_are_named_by_number() {
    for (text, expected) in [
        (
            "198.51.100.9\n198.51.100.300\n\n198.51.100.0/33\noops\n198.51.100.1 192.0.2.1\n198.51.100\n",
            &[2, 4, 5, 6, 7][..],
        ),
        ("198.51.100\n198.51.100.9\n", &[1]),
        ("deny 198.51.100.9;\ndeny 198.51.100;\nALL: 203.0.113. EXCEPT 203.0.113.5\n", &[2, 3]),
        (
            "id,ip,reason\r\n1,198.51.100.9,\"two\r\nlines\"\r\n\r\n2,nope,x\r\n3,198.51.100.7,\"open\r\n4,198.51.100.8,x\r\n",
            &[5, 6],
        ),
        ("[\n\"198.51.100.9\",\n7,\n{\"src\": \"192.0.2.1\"}\n]", &[3, 4]),
    ] {
        assert_eq!(
            reading(text).unreadable.lines.iter().map(|(line, _)| *line).collect_vec(),
            expected,
            "{text}"
        );
    }
}

#[test]
fn what_only_looks_like_a_ban_is_not_one_and_nothing_is_dropped_silently() {
    for (text, bans, remarks) in [
        ("Version: 1.2\nUpdated: 02.01.27\nAllow: 192.0.2.1\n198.51.100.9\n", "198.51.100.9", 3),
        ("198.51.100.9\nError: 192.0.2.1 blocked\n<b>Fatal error</b><br />\n", "198.51.100.9", 2),
        ("198.51.100.9 # scraper, 192.0.2.1\n", "198.51.100.9", 0),
        ("198.51.100.9,office,deny\n192.0.2.1,office,allow\n192.0.2.2 \"\";\n", "198.51.100.9", 2),
        (
            "198.51.100.1 - 198.51.100.9 // note\n192.0.2.1 to 192.0.2.9\n",
            "198.51.100.1-198.51.100.9",
            1,
        ),
        (
            "start,end\n198.51.100.7,\n198.51.100.8,\n203.0.113.0,203.0.113.255\n",
            "198.51.100.7 198.51.100.8 203.0.113.0/24",
            0,
        ),
        ("id,ip\n#2,192.0.2.1\n#N/A,198.51.100.9\n", "198.51.100.9", 1),
        (
            "end,start,expires_at\n203.0.113.255,203.0.113.0,2099-01-01 05:30:00+05:30\n",
            "203.0.113.0/24",
            0,
        ),
        ("id,ip,reason\n1,,x\n2,198.51.100.9,y\n#3,192.0.2.1,z\n", "198.51.100.9", 2),
        ("{\"range\": 30, \"data\": [\"198.51.100.9\"]}", "198.51.100.9", 0),
        ("{\"action\": \"allow\", \"ips\": [\"192.0.2.1\"]}", "", 1),
        (
            "{\"networks\": [\"203.0.113.0/24\"], \"ips\": [\"198.51.100.9\"], \"x\": [\"192.0.2.1\"]}",
            "198.51.100.9 203.0.113.0/24",
            1,
        ),
    ] {
        let reading = reading(text);
        assert_eq!(
            (reading.skipped.count + reading.unreadable.count, targets(reading).as_str()),
            (remarks, bans),
            "{text}"
        );
    }
    for text in [
        "src,dst\n198.51.100.9:51234,192.0.2.1\n",
        "{\"error\": \"slow down\", \"ip\": \"192.0.2.1\"}",
    ] {
        assert!(read(text.as_bytes(), &Options::default()).is_err(), "{text}");
    }
}

#[test]
fn what_is_not_a_list_or_is_ambiguous_is_refused() {
    let two = "src,dst\n198.51.100.9,192.0.2.1\n";
    for (text, cause) in [
        ("<html>\n192.0.2.1\n", "web page"),
        ("Too many requests", "no address"),
        ("{\"data\": [\"192.0.2.1\",", "cut off"),
        (two, "--column"),
    ] {
        assert!(
            read(text.as_bytes(), &Options::default()).unwrap_err().to_string().contains(cause),
            "{text}"
        );
    }
    for column in ["src", "1"] {
        assert_eq!(
            targets(
                read(
                    two.as_bytes(),
                    &Options { column: Some(column.into()), ..Options::default() }
                )
                .unwrap()
            ),
            "198.51.100.9"
        );
    }
}

#[test]
fn an_exception_from_a_ban_is_not_dropped() {
    for (text, line) in [
        ("allow 203.0.113.5;\nallow 192.0.2.1;\ndeny 203.0.113.0/24;\n", 1),
        ("geo $bad {\n 203.0.0.0/16 1;\n 203.0.1.0/24 1;\n 203.0.113.0/25 0;\n ::1 0;\n}\n", 4),
        ("add bad 2001:db8::/32\nadd bad 2001:db8::1 nomatch\nadd bad 192.0.2.1 nomatch\n", 2),
        ("ip,action\n203.0.113.0/24,deny\n203.0.113.5,allow\n203.0.0.0/8,allow\n", 3),
        ("{\"ip\": \"203.0.113.0/24\"}\n{\"ip\": \"203.0.113.5\", \"action\": \"allow\"}\n", 2),
    ] {
        let unreadable = reading(text).unreadable.lines;
        assert!(
            matches!(&unreadable[..], [(at, cause)] if *at == line && cause.contains("allow add")),
            "{text}: {unreadable:?}"
        );
    }
}

#[test]
fn a_ban_that_ends_is_never_made_permanent() {
    let (now, hour) = (now_ms(), 3_600_000);
    let (in_2099, soon) =
        (4_070_908_800_000..=4_070_908_800_000, now + hour - 1000..=now + 2 * hour);
    for (text, when) in [
        ("ip,Expires\n198.51.100.9,2099-01-01T00:00:00Z\n", &in_2099),
        ("ip,valid_until\n198.51.100.9,4070908800\n", &in_2099),
        ("{\"ip\": \"198.51.100.9\", \"expiry\": 4070908800000}", &in_2099),
        ("ip,expiration\n198.51.100.9,1h0m1.5s\n", &soon),
        ("ip,expiration\n198.51.100.9,-5m\n", &(1..=now)),
        ("{\"value\": \"198.51.100.9\", \"scope\": \"Ip\", \"duration\": \"1h\"}", &soon),
        ("add bad 198.51.100.9 timeout 3600 comment \"timeout 1\"\n", &soon),
    ] {
        let expires = reading(text).groups.into_keys().next().and_then(|label| label.expires);
        assert!(expires.is_some_and(|expiry| when.contains(&expiry.0)), "{text}: {expires:?}");
    }
    assert_eq!(
        reading("add bad 198.51.100.9 timeout 0").groups.keys().next().unwrap().expires,
        None
    );
    let vague = "ip,expires\n198.51.100.9,1/2/2099\n";
    assert_eq!(reading(vague).unreadable.count, 1);
    let for_a_feed = Options { targets_only: true, ..Options::default() };
    assert_eq!(targets(read(vague.as_bytes(), &for_a_feed).unwrap()), "198.51.100.9");
}

#[test]
fn a_reason_in_another_encoding_is_asked_about_and_then_kept() {
    let gbk = b"ip,reason\n198.51.100.9,\xc5\xc0\xb3\xe6\n";
    assert!(read(gbk, &Options::default()).unwrap().unreadable.lines[0].1.contains("--encoding"));
    let reading =
        read(gbk, &Options { encoding: Some("gbk".into()), ..Options::default() }).unwrap();
    assert_eq!(reading.groups.keys().next().unwrap().reason, "爬虫");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_list_is_read_or_refused_but_never_panics(form in 0..FORMS.len(), at: prop::sample::Index, cut in 0..9usize, noise in "[\"\r\n,;:{}\\[\\] é#]{0,3}") {
        let mut bytes = FORMS[form].as_bytes().to_vec();
        let at = at.index(bytes.len());
        bytes.splice(at..(at + cut).min(bytes.len()), noise.bytes());
        if let Ok(reading) = read(&bytes, &Options::default()) {
            prop_assert!(reading.unreadable.lines.iter().all(|&(line, _)| (1..=bytes.len()).contains(&line)));
        }
    }
}
