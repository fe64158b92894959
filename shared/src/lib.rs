//! The model that the control plane and the sidecars agree on. Nothing here opens a socket.

pub mod blacklist;
pub mod certificates;
mod digest;
pub mod pardon;
pub mod path;
pub mod pinning;
pub mod plural;
pub mod policy;
pub mod problems;
pub mod sessions;
pub mod state_folder;
pub mod table;
pub mod target;
pub mod target_map;
pub mod time;
pub mod update;

#[cfg(test)]
mod properties;
