//! The digest by which a sidecar's bans or sessions are compared with the control plane's.

/// A sum of the entries' hashes, so it does not depend on the order in which they came.
#[derive(Clone, Copy, Debug, Default)]
pub struct Digest(pub u64);

impl Digest {
    /// Takes the hashes of an entry before and after a change. `None` where there is no entry.
    pub fn replace(&mut self, old: Option<u64>, new: Option<u64>) {
        self.0 = self.0.wrapping_sub(old.unwrap_or(0)).wrapping_add(new.unwrap_or(0));
    }
}
