//! What the name of a column, or of a JSON key, says that it holds.

use crate::words::names_allowlist;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Address,
    /// An address, or else the prefix length of one in another column.
    AddressOrMask,
    /// The ends of a range.
    First,
    Last,
    Mask,
    Reason,
    Expiry,
    /// The time that is left, where a bare number is seconds.
    Seconds,
    /// A word such as `deny`.
    Verdict,
    /// Yes or no. The entry is a ban if it is this.
    Switch(bool),
    /// What kind of thing is banned, as CrowdSec says it.
    Scope,
    Ignored,
    Unknown,
}

impl Role {
    /// Of a name without case or punctuation.
    pub fn of(name: &str) -> Self {
        match name {
            "target" | "ip" | "ipaddress" | "address" | "addr" | "network" | "netblock"
            | "ipprefix" | "ipv4prefix" | "ipv6prefix" | "range" | "value" => Self::Address,
            "cidr" | "prefix" => Self::AddressOrMask,
            "mask" | "netmask" | "subnetmask" | "masklen" | "prefixlength" | "prefixlen"
            | "bits" => Self::Mask,
            "reason" | "comment" | "comments" | "note" | "notes" | "description" | "remark"
            | "remarks" | "scenario" | "原因" | "备注" => Self::Reason,
            "expiresat" | "expireat" | "expires" | "expire" | "expiry" | "expiration"
            | "expirationdate" | "expirydate" | "expireson" | "until" | "validuntil"
            | "banneduntil" | "blockeduntil" | "duration" | "banduration" | "expirationtime"
            | "expirytime" | "expiretime" | "validto" => Self::Expiry,
            "ttl" | "timeout" | "bantime" | "expiresin" | "seconds" => Self::Seconds,
            "status" | "state" | "action" | "mode" | "verdict" | "policy" | "decision"
            | "remediation" | "access" | "aktion" | "statut" | "estado" | "状态" | "操作"
            | "动作" => Self::Verdict,
            "scope" => Self::Scope,
            // These say what an address is, and not what to do with it.
            "istor" | "ispublic" | "isproxy" | "isvpn" | "ishosting" | "ismobile" => Self::Ignored,
            _ => Self::of_switch(name).or_else(|| Self::of_end(name)).unwrap_or(Self::Unknown),
        }
    }

    fn of_switch(name: &str) -> Option<Self> {
        match name.trim_prefix("is") {
            "enabled" | "enable" | "active" | "ban" | "banned" | "block" | "blocked" | "deny"
            | "blacklisted" | "listed" => Some(Self::Switch(true)),
            "disabled" | "inactive" | "deleted" | "removed" | "expired" | "simulated"
            | "dryrun" | "allow" | "allowed" | "allowlisted" | "whitelist" | "whitelisted"
            | "trusted" | "exempt" | "falsepositive" => Some(Self::Switch(false)),
            _ => None,
        }
    }

    fn of_end(name: &str) -> Option<Self> {
        let nouns = ["address", "addr", "range", "ipv4", "ipv6", "ip"];
        match nouns.iter().fold(name.to_owned(), |rest, noun| rest.replace(noun, "")).as_str() {
            "start" | "starting" | "first" | "from" | "begin" | "low" | "min" => Some(Self::First),
            "end" | "ending" | "last" | "to" | "stop" | "high" | "max" => Some(Self::Last),
            _ => None,
        }
    }

    pub fn holds_address(self) -> bool {
        matches!(self, Self::Address | Self::AddressOrMask | Self::First)
    }
}

/// What a name suggests where it gives no role, or where a cell does not fit its role.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Hint {
    Expiry,
    Exemption,
    #[default]
    Nothing,
}

impl Hint {
    pub fn of(name: &str) -> Self {
        const EXPIRY: [&str; 4] = ["expir", "duration", "until", "deadline"];
        const EXEMPTION: [&str; 8] =
            ["unban", "unblock", "delist", "lifted", "removed", "exempt", "exclude", "ignore"];
        let has_any = |words: &[&str]| words.iter().any(|word| name.contains(word));
        let is_end = matches!(name, "end" | "ends" | "endat" | "endsat" | "enddate" | "endtime");
        let is_unit = matches!(name.trim_prefix("ban"), "days" | "hours" | "minutes");
        let is_switch = Role::of_switch(name) == Some(Role::Switch(false));
        if is_switch || has_any(&EXEMPTION) || (names_allowlist(name) && !name.contains("score")) {
            Self::Exemption
        } else if is_end || is_unit || has_any(&EXPIRY) {
            Self::Expiry
        } else {
            Self::Nothing
        }
    }
}

/// A prefix length or a dotted mask, which some lists keep apart from its address.
pub fn is_mask(text: &str) -> bool {
    let text = text.trim().trim_prefix('/');
    text.parse::<f64>().is_ok() || (text.starts_with("255.") && !text.contains('/'))
}
