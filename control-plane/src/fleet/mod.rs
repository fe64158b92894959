//! The sidecars: their streams, who is among them, and what they count together.

pub mod auto_bans;
pub mod debts;
pub mod roster;
pub mod stream;
