//! The words with which lists say whether an address is banned.

use crate::text::simplified;

/// When an entry says several of these, the greatest counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Meaning {
    #[default]
    Ban,
    /// The entry is no ban, though another one may cover its address.
    Inactive,
    /// The address is to be served.
    Allow,
}

pub fn meaning(text: &str) -> Option<Meaning> {
    if text.len() > 24 || text.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    Some(match simplified(text).as_str() {
        "ban" | "banned" | "block" | "blocked" | "deny" | "denied" | "drop" | "reject"
        | "rejected" | "black" | "blacklist" | "blacklisted" | "blocklist" | "denylist"
        | "listed" | "active" | "enabled" | "online" | "offline" | "malicious" | "黑名单"
        | "封禁" | "禁止" | "拒绝" => Meaning::Ban,
        "unban" | "unbanned" | "unblock" | "unblocked" | "delisted" | "lifted" | "removed"
        | "deleted" | "revoked" | "expired" | "inactive" | "disabled" | "simulated" | "captcha"
        | "challenge" | "throttle" | "解封" => Meaning::Inactive,
        "allow" | "allowed" | "allowlist" | "allowlisted" | "accept" | "accepted" | "permit"
        | "permitted" | "pass" | "bypass" | "white" | "whitelist" | "whitelisted" | "trusted"
        | "exempt" | "except" | "ok" | "falsepositive" | "白名单" | "允许" | "放行" => {
            Meaning::Allow
        }
        _ => return None,
    })
}

/// Words with which lists say what an address has done, and so never whether it is banned.
pub fn names_threat(text: &str) -> bool {
    const THREATS: [&str; 16] = [
        "abuse", "attack", "bot", "brute", "c2", "ddos", "exploit", "mail", "malware", "phish",
        "scan", "scrap", "smtp", "spam", "ssh", "web",
    ];
    let text = simplified(text);
    THREATS.iter().any(|threat| text.starts_with(threat))
}

pub fn truth(text: &str) -> Option<bool> {
    match simplified(text).as_str() {
        "true" | "yes" | "y" | "on" | "1" | "是" => Some(true),
        "false" | "no" | "n" | "off" | "0" | "否" => Some(false),
        _ => None,
    }
}

/// The name of a set, a variable or a key, such as `$trusted` but not `$untrusted`.
pub fn names_allowlist(name: &str) -> bool {
    let name = simplified(name);
    ["allow", "white", "trust"]
        .iter()
        .filter_map(|word| name.split_once(word))
        .any(|(before, _)| !["dis", "not", "un"].iter().any(|negation| before.ends_with(negation)))
}
