//! Targets that would do harm as bans, and are refused or held back.

use sidegate_shared::target::Target;

use super::Config;

impl Config {
    /// Why a ban of this target takes `--force`.
    pub(crate) fn hazard(&self, target: Target) -> Option<String> {
        if target.is_very_wide() {
            return Some("it is wider than an IPv4 /8 or an IPv6 /19".to_owned());
        }
        self.trusted_proxy_in(target).map(|proxy| format!("it covers the trusted proxy {proxy}"))
    }

    /// Why imports and feeds leave a target out: popular lists hold networks that would cut off the operator's own load balancer.
    pub(crate) fn privacy(&self, target: Target) -> Option<&'static str> {
        let special = target.is_special().then_some("it covers a private or reserved network");
        special.or(self.trusted_proxy_in(target).map(|_| "it covers a trusted proxy"))
    }

    pub(crate) fn trusted_proxies(&self) -> impl Iterator<Item = Target> {
        self.services.values().flat_map(|service| &service.trusted_proxies).copied()
    }

    pub(crate) fn trusted_proxy_in(&self, target: Target) -> Option<Target> {
        self.trusted_proxies().find(|proxy| proxy.overlaps(target))
    }
}
