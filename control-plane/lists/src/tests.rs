//! Each form, and what must never become a ban.

use itertools::Itertools;
use proptest::{prelude::*, test_runner::RngSeed};

use sidegate_shared::time::{Expiry, now_ms};

use crate::{Format, NotAList, Options, Reading};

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

fn read(bytes: &[u8], options: &Options) -> Result<Reading, NotAList> {
    crate::read(bytes, None, options).map(|(_, reading)| reading)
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
        for bytes in as_saved(form) {
            let reading = read(&bytes, &Options::default()).unwrap();
            assert_eq!(
                (reading.unreadable.lines.clone(), targets(reading).as_str()),
                (vec![], THREE),
                "{form}"
            );
        }
    }
}

fn as_saved(text: &str) -> [Vec<u8>; 4] {
    [
        text.into(),
        format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        text.replace('\n', "\r").into(),
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ]
}

/// Lists with text beside their addresses that changes a size or a meaning.
const QUALIFIED: [(Format, &str); 24] = [
    (
        Format::Csv,
        "ip,type,false_positive\n198.51.100.9,black,0\n192.0.2.1,white,0\n192.0.2.2,black,1\n203.0.113.0/24,black,\n2001:db8:5::/48,black,0\n",
    ),
    (
        Format::Csv,
        "Start\tEnd\tSize\n198.51.100.9\t198.51.100.9\t32\n203.0.113.0\t203.0.113.255\t24\n2001:db8:5::/48\t\t\n",
    ),
    (Format::Plain, "198.51.100.9,botnet\n203.0.113.0/24,botnet\n2001:db8:5::/48,scanner\n"),
    (
        Format::Plain,
        "198.51.100.9 404 scanner\n203.0.113.0/24 512 scanner\n2001:db8:5::/48 scraper\n",
    ),
    (Format::Plain, "198.51.100.9\t/32\n203.0.113.0\t/24\n2001:db8:5:: /48\n"),
    (Format::Plain, "198.51.100.9 255.255.255.255\n203.0.113.0,255.255.255.0,x\n2001:db8:5::/48\n"),
    (Format::Plain, "! a comment\n198.51.100.9\n! 192.0.2.1\n203.0.113.0/24\n2001:db8:5::/48\n"),
    (
        Format::Plain,
        "198.51.100.9 ; spam\n203.0.113.0/24 ; scans\n2001:db8:5::/48 ; spam\n192.0.2.1 ; allow\n",
    ),
    (
        Format::Plain,
        "198.51.100.9 24 ssh scans\n203.0.113.0/24 8 spam\n2001:db8:5::/48 90 seen 2020-01-01\n",
    ),
    (
        Format::Csv,
        "ip,state\n198.51.100.9,Blocked\n192.0.2.1,unblocked\n203.0.113.0/24,黑名单\n192.0.2.2,白名单\n2001:db8:5::/48,active\n",
    ),
    (
        Format::Csv,
        "ip;ip_end;Active\n198.51.100.9;;yes\n192.0.2.1;;no\n203.0.113.0;203.0.113.255;1\n2001:db8:5::/48;;TRUE\n",
    ),
    (
        Format::Csv,
        "scope,value\nip,198.51.100.9\ncountry,AQ\nrange,203.0.113.0/24\nrange,2001:db8:5::/48\n",
    ),
    (
        Format::Json,
        r#"[{"ip": "198.51.100.9", "ip_end": "198.51.100.9"}, {"startIp": "203.0.113.0", "endIp": "203.0.113.255"}, {"ip": "2001:db8:5::", "bits": 48}]"#,
    ),
    (
        Format::Json,
        r#"[{"ip": "198.51.100.9", "enabled": true}, {"ip": "192.0.2.1", "enabled": false}, {"ip": "192.0.2.2", "isWhitelisted": 1}, "203.0.113.0/24", "2001:db8:5::/48"]"#,
    ),
    (
        Format::Json,
        r#"{"status": "ok", "data": [{"enabled": false, "ips": ["192.0.2.1"]}, {"ips": ["198.51.100.9", "203.0.113.0/24", "2001:db8:5::/48"]}]}"#,
    ),
    (
        Format::Crowdsec,
        r#"[{"origin": "cscli", "scope": "Ip", "type": "ban", "value": "198.51.100.9", "duration": "1h"},
        {"scope": "Ip", "type": "captcha", "value": "192.0.2.1", "duration": "1h"}, {"scope": "Ip", "type": "captcha", "value": "203.0.113.5", "duration": "1h"},
        {"scope": "Ip", "type": "ban", "value": "192.0.2.2", "duration": "1h", "simulated": true}, {"scope": "Country", "type": "ban", "value": "AQ", "duration": "1h"},
        {"source": {"ip": "192.0.2.3"}, "decisions": [{"scope": "Range", "type": "ban", "value": "203.0.113.0/24", "duration": "1h"}, {"scope": "range", "type": "ban", "value": "2001:db8:5::/48", "duration": "1h"}]}]"#,
    ),
    (
        Format::Ipset,
        "create nets hash:ip family inet netmask 24\nadd nets 203.0.113.0\ncreate one hash:ip\nadd one 198.51.100.9\ncreate six hash:ip family inet6 netmask 48\nadd six 2001:db8:5::\n",
    ),
    (
        Format::Rir,
        "2|rir|20270101|4|19830705|20270101|+0000\nrir|*|ipv4|*|2|summary\nrir|ZZ|asn|64496|1|20200101|assigned\nrir|ZZ|ipv4|198.51.100.9|1|20200101|assigned\nrir|ZZ|ipv4|203.0.113.0|256|20200101|allocated\nrir|ZZ|ipv6|2001:db8:5::|48|20200101|allocated|id\n",
    ),
    (
        Format::Postfix,
        "192.0.2.1 OK\n198.51.100.9 REJECT spam\n203.0.113.0/24\treject\n[2001:db8:5::]/48 554 go away\n192.0.2.2 DUNNO\n192.0.2.3 WARN odd\n",
    ),
    (
        Format::Ipfilter,
        "198.051.100.009 - 198.051.100.009 , 000 , one\n203.000.113.000 - 203.000.113.255 , 127 , two, inc\n192.000.002.000 - 192.000.002.255 , 128 , three\n2001:db8:5::/48 , 0 , four\n",
    ),
    (
        Format::Ipfilter,
        "My filter\n198.51.100.9-198.51.100.9;000;one\n\"203.0.113.0-203.0.113.255\";\"100\"\n192.0.2.0-192.0.2.9\t200\n2001:db8:5::/48;0\n",
    ),
    (
        Format::Apache,
        "Options -Indexes\n<RequireNone>\nRequire ip 198.51.100.9 203.0.113.\n</RequireNone>\nRequire ip 192.0.2.1\nDeny from 2001:db8:5::/48\n",
    ),
    (
        Format::Nginx,
        "server {\n listen 192.0.2.1:80;\n root /srv;\n deny 198.51.100.9;\n allow 198.51.100.0/24;\n deny 203.0.113.0/24;\n deny 2001:db8:5::/48;\n}\n",
    ),
    (
        Format::Nginx,
        "198.51.100.9 1;\n192.0.2.1 0;\n203.0.113.0/24 yes;\n2001:db8:5::/48 blocked;\n",
    ),
];

#[test]
fn text_that_changes_a_size_or_a_meaning_is_understood() {
    for (format, text) in QUALIFIED {
        for (bytes, given) in as_saved(text).into_iter().cartesian_product([None, Some(format)]) {
            let outcome = crate::read(&bytes, given, &Options::default());
            let (chosen, reading) = outcome.unwrap_or_else(|error| panic!("{error}: {text}"));
            assert_eq!(
                (chosen, reading.unreadable.lines.clone(), targets(reading).as_str()),
                (format, vec![], THREE),
                "{text}"
            );
        }
    }
}

/// The first thing that an import would complain of.
fn complaint(text: &str, options: &Options) -> Option<String> {
    match read(text.as_bytes(), options) {
        Ok(reading) => {
            reading.unreadable.lines.first().map(|(line, cause)| format!("line {line}: {cause}"))
        }
        Err(error) => Some(error.to_string()),
    }
}

#[test]
fn text_that_could_change_them_is_asked_about_and_the_flag_settles_it() {
    for (text, line, column) in [
        ("198.51.100.9,32\n203.0.113.0,24\n2001:db8:5::,48\n", 2, "2"),
        ("198.51.100.9 1\n203.0.113.0 256\n", 2, "2"),
        ("ip,size\n198.51.100.9,32\n203.0.113.0,24.0\n", 3, "size"),
        (r#"[{"ip": "203.0.113.0", "len": 24}]"#, 1, "len"),
        (r#"[{"ip": "203.0.113.0", "bis": "203.0.113.255"}]"#, 1, "bis"),
        ("203.0.113.0 until 203.0.113.255\n", 1, "2"),
        ("ip,status\n198.51.100.9,blocked\n192.0.2.1,erlaubt\n", 3, "status"),
        ("198.51.100.9,deny\n192.0.2.1,erlaubt\n", 2, "2"),
        ("198.51.100.9 gesperrt\n192.0.2.1 erlaubt\n203.0.113.1 gesperrt\n", 2, "2"),
        ("198.51.100.9\n192.0.2.1 do not block\n", 2, "2"),
        (r#"[{"ip": "198.51.100.9", "bad": true}, {"ip": "192.0.2.1", "bad": false}]"#, 1, "bad"),
        ("198.51.100.9,24h\n", 1, "2"),
        ("ip,ends\n198.51.100.9,2099-01-01\n", 2, "ends"),
        (r#"{"expires": "1h", "ips": ["198.51.100.9"]}"#, 1, "expires"),
        ("start,count\n198.51.100.0,64\n192.0.2.16,16\n", 2, "count"),
        ("ip,end\n198.51.100.10,200\n", 2, "end"),
        ("ip,whitelisted\n198.51.100.9,\n192.0.2.1,x\n", 3, "whitelisted"),
        ("ip,Unbanned on\n198.51.100.9,\n192.0.2.1,2026-11-15\n", 3, "unbannedon"),
        ("ip,days\n198.51.100.9,7\n", 2, "days"),
        ("ip,for\n198.51.100.9,7d\n", 2, "for"),
        ("ip,End date\n198.51.100.9,31/03/2027\n", 2, "enddate"),
        (r#"[{"ip": "198.51.100.9", "expires_ts": 1700000000}]"#, 1, "expirests"),
        (&format!("198.51.100.9 {}\n", now_ms() / 1000 + 600), 1, "2"),
        (r#"[{"ip": "192.0.2.1", "rule": {"action": "allow"}}]"#, 1, "rule"),
        (r#"[{"ip": "192.0.2.1", "tags": ["whitelist"]}]"#, 1, "tags"),
        ("geo $country {\n 198.51.100.9 AQ;\n}\n", 2, "value"),
    ] {
        let asked = complaint(text, &Options::default()).unwrap_or_default();
        assert!(
            asked.starts_with(&format!("line {line}: "))
                && asked.contains(&format!("--ignore {column}")),
            "{text}: {asked}"
        );
        let settled = Options { ignore: vec![column.into()], ..Options::default() };
        assert_eq!(complaint(text, &settled), None, "{text}");
    }
    for (text, column) in [
        ("198.51.100.9,32\n203.0.113.0,24\n2001:db8:5::,48\n", "1/2"),
        (
            r#"[{"a": "198.51.100.9"}, {"a": "203.0.113.0", "n": 24}, {"a": "2001:db8:5::", "n": 48}]"#,
            "a/n",
        ),
    ] {
        let options = Options { column: Some(column.into()), ..Options::default() };
        assert_eq!(targets(read(text.as_bytes(), &options).unwrap()), THREE);
    }
}

#[test]
fn scores_are_harmless_in_a_long_list() {
    for highest in [1, 10, 32, 100, 5000] {
        let lines = (0..5000u32).map(|n| {
            let address = std::net::Ipv4Addr::from(n.wrapping_mul(2_654_435_761));
            format!("{address}\t{}\n", 1 + n.wrapping_mul(40_503) / 7 % highest)
        });
        assert_eq!(reading(&lines.collect::<String>()).entries, 5000);
    }
}

#[test]
fn a_line_that_is_cut_short_or_contradicted_is_never_a_ban() {
    for (text, line) in [
        ("Deny from 198.51.100.9\nDeny from 203.0.113..\n", 2),
        ("ALL: 198.51.100.9\nALL: 203.0..\n", 2),
        ("allow 203.0.113.0/24;\ndeny 203.0.113.5;\n", 2),
        ("203.0.113.0/24 OK\n203.0.113.5 REJECT\n", 2),
        ("ip,prefix\n203.0.113.0/24,25\n", 2),
        ("Whitelist\n192.0.2.1\n", 1),
        ("[[\"203.0.113.0\", \"203.0.113.255\"]]", 1),
    ] {
        let complaint = complaint(text, &Options::default()).unwrap_or_default();
        assert!(complaint.starts_with(&format!("line {line}: ")), "{text}: {complaint}");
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
        ("allowed_ip,owner\n192.0.2.1,office\n", "", 1),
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
        ("198.51.100.9\n203.0.113.0/24\n!203.0.113.5\n", 3),
        ("203.0.113.5,deny\n203.0.113.5,allow\n", 2),
        ("{\"deny\": [\"203.0.113.0/24\"],\n\"allow\": [\"203.0.113.5\"]}", 2),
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
        ("ip,expires\n198.51.100.9,2099-01-01\n", &in_2099),
        ("ip,expires\n198.51.100.9,Forever\n", &(Expiry::NEVER.0..=Expiry::NEVER.0)),
        ("duration,scope,value\n1h,ip,198.51.100.9\n", &soon),
        ("{\"ip\": \"198.51.100.9\", \"ttl\": 3600}", &soon),
        ("create bad hash:ip timeout 3600\nadd bad 198.51.100.9\n", &soon),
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
    let without = Options { ignore: vec!["expires".into()], ..Options::default() };
    assert_eq!(targets(read(vague.as_bytes(), &without).unwrap()), "198.51.100.9");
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
    fn a_damaged_list_is_read_or_refused_but_never_panics(form in 0..FORMS.len() + QUALIFIED.len(), at: prop::sample::Index, cut in 0..9usize, noise in "[\"\r\n,;:{}\\[\\] é#]{0,3}") {
        let mut forms = FORMS.into_iter().chain(QUALIFIED.map(|(_, text)| text));
        let mut bytes = forms.nth(form).unwrap().as_bytes().to_vec();
        let at = at.index(bytes.len());
        bytes.splice(at..(at + cut).min(bytes.len()), noise.bytes());
        if let Ok(reading) = read(&bytes, &Options::default()) {
            prop_assert!(reading.unreadable.lines.iter().all(|&(line, _)| (1..=bytes.len()).contains(&line)));
        }
    }
}
