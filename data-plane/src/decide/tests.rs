use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sidegate_shared::{blacklist::Layer, table::Table, target::Target, time::Expiry};

use super::{
    client_address::{Origin, Peer},
    *,
};
use crate::{report::metrics::Metrics, wire::HeadReader};

const SERVICE: &str = r#"
    upstreams = ["a:1"]
    trusted_proxies = ["127.0.0.1"]
    bounds = { body_size = "1KiB" }
    routes = [{ path = "/api" }, { path = "/api/v2" }, { host = "*.example" }]
    limits = [
        { name = "login", rate = "1/10s", paths = ["/login"] },
        { name = "trial", rate = "1/10s", paths = ["/search"], dry_run = true },
        { name = "per-user", rate = "1/10s", paths = ["/export"], key = ["user"] },
    ]
    sessions = { key = "s:{id}", user_field = "user" }
"#;

fn blacklist() -> Blacklist {
    let layer = |entries: &[(&str, Expiry)]| {
        Table::from_sorted(
            entries
                .iter()
                .map(|&(target, expiry)| (target.parse::<Target>().unwrap(), Some(expiry))),
        )
    };
    let mut delta = [(); 3].map(|()| Table::default());
    delta[Layer::Ban as usize] =
        layer(&[("192.0.2.0/28", Expiry::NEVER), ("192.0.2.20", Expiry(5000))]);
    delta[Layer::Allow as usize] = layer(&[("192.0.2.2", Expiry::NEVER)]);
    delta[Layer::DryRun as usize] = layer(&[("192.0.2.30", Expiry::NEVER)]);
    Blacklist::default().apply(&delta)
}

/// Each step is a second, the last octet of the client, a target with any further lines, and the outcome.
fn story(steps: &[(u64, u8, &str, &str)]) {
    let service = Service::from_toml(SERVICE).unwrap();
    let metrics = Arc::new(Metrics::new(1));
    let rules = Rules::new(&service, |limit| Limit::new(limit, "shop", "store", &metrics));
    let limiter = Limiter::new(64, metrics);
    let blacklist = blacklist();
    let start = Instant::now();
    for &(second, client, request, expected) in steps {
        let (target, more) = request.split_once(' ').unwrap_or((request, "Host: a"));
        let text =
            format!("GET {target} HTTP/1.1\r\n{more}\r\nX-Forwarded-For: 192.0.2.{client}\r\n\r\n");
        let (head, _) = HeadReader::default().request(text.as_bytes(), 1024).unwrap().unwrap();
        let origin =
            Origin::find(Peer { address: [127, 0, 0, 1].into(), is_direct: true }, &head, &service);
        let time =
            Moment { instant: start + Duration::from_secs(second), unix_ms: &|| second * 1000 };
        let facts = Facts::gather(&head, origin, time);
        let decided = decide(&blacklist, &rules, &limiter, &facts)
            .and_then(|permit| limit_user(permit, &rules, &limiter, &facts, Some("ann")));
        let outcome = match decided {
            Ok(Permit { would_refuse: Some(reason), .. }) => format!("but for {reason}"),
            Ok(permit) => format!("pool {}", permit.pool),
            Err(Refusal::Limited { limit, retry_after, .. }) => {
                format!("{limit} for {retry_after:?}")
            }
            Err(refusal) => refusal.status().unwrap().as_str().to_owned(),
        };
        assert_eq!(outcome, expected, "{request} from {client} at {second}");
    }
}

#[test]
fn an_allow_entry_outranks_a_ban_and_a_ban_outranks_a_flaw() {
    story(&[
        (0, 1, "/", "403"),
        (0, 2, "/", "pool 3"),
        (0, 1, "/ Host: a/b", "403"),
        (0, 2, "/ Host: a/b", "400"),
        (4, 20, "/", "403"),
        (6, 20, "/", "pool 3"),
        (6, 30, "/", "but for blacklist"),
        (6, 99, "/ Host: a\r\nContent-Length: 1025", "413"),
    ]);
}

#[test]
fn the_most_specific_host_wins_and_then_the_longest_path() {
    story(&[
        (0, 99, "/api/v1", "pool 0"),
        (0, 99, "/%61pi//v2/x", "pool 1"),
        (0, 99, "/API", "pool 3"),
        (0, 99, "/api/v2 Host: b.example", "pool 2"),
        (0, 99, "/x/..;/api", "400"),
    ]);
}

#[test]
fn limits_count_by_their_key_and_spare_allowed_clients() {
    story(&[
        (0, 99, "/login", "pool 3"),
        (3, 99, "/LOGIN/", "login for 7s"),
        (3, 98, "/login", "pool 3"),
        (10, 99, "/login", "pool 3"),
        (10, 2, "/login", "pool 3"),
        (10, 2, "/login", "pool 3"),
        (10, 99, "/search", "pool 3"),
        (10, 99, "/search", "but for trial"),
        (10, 99, "/export", "pool 3"),
        (11, 98, "/export", "per-user for 9s"),
    ]);
}
