//! The sidecar's files: a line that names the format, then the stream's own messages. One has a snapshot and the deltas
//! after it, and the other the bans that came ahead. Each message is framed by its length (4 bytes) and its XXH3 (8), big-endian.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use sidegate_proto::{self as pb, Policy, Seal, Update, Version};
use sidegate_shared::update::{Assembly, Versioned, sealed, snapshot_chunks};
use xxhash_rust::xxh3::xxh3_64;

use super::ahead::Ahead;

const FORMAT: &[u8] = b"sidegate snapshot 1\n";
const AHEAD_FORMAT: &[u8] = b"sidegate ahead 1\n";

#[derive(Clone)]
pub struct Stored {
    pub bans: Versioned,
    pub policy: Policy,
}

/// All that a file has.
pub enum Content {
    Snapshot(Stored),
    Ahead(Ahead),
}

impl Content {
    pub fn version(&self) -> Option<Version> {
        match self {
            Self::Snapshot(stored) => Some(stored.bans.version.clone()),
            Self::Ahead(ahead) => ahead.last().map(|last| last.version.clone()),
        }
    }
}

pub fn frame(message: &impl Message, out: &mut Vec<u8>) {
    let message = message.encode_to_vec();
    out.put_u32(message.len() as u32);
    out.put_u64(xxh3_64(&message));
    out.put_slice(&message);
}

fn unframe<M: Message + Default>(bytes: &mut Bytes) -> Result<M> {
    ensure!(bytes.len() >= 12, "it is cut short");
    let length = bytes.get_u32() as usize;
    let checksum = bytes.get_u64();
    ensure!(bytes.len() >= length, "it is cut short");
    let message = bytes.split_to(length);
    ensure!(xxh3_64(&message) == checksum, "it is corrupt");
    Ok(M::decode(message)?)
}

/// What the file has as far as it is whole, and what kept it from reading further. A missing file is neither.
fn read_with<T: Default>(path: &Path, replay: fn(Bytes, &mut T) -> Result<()>) -> (T, Result<()>) {
    let mut content = T::default();
    let outcome = match fs::read(path) {
        Ok(bytes) => replay(bytes.into(), &mut content),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error.into()),
    };
    (content, outcome.with_context(|| path.display().to_string()))
}

pub fn read(path: &Path) -> (Option<Stored>, Result<()>) {
    read_with(path, replay)
}

pub fn read_ahead(path: &Path) -> (Ahead, Result<()>) {
    read_with(path, |mut bytes, ahead: &mut Ahead| {
        ensure!(bytes.starts_with(AHEAD_FORMAT), "it is not in a format that this release reads");
        bytes.advance(AHEAD_FORMAT.len());
        while !bytes.is_empty() {
            ahead.push(Arc::new(unframe::<pb::Ahead>(&mut bytes)?.try_into()?));
        }
        Ok(())
    })
}

fn replay(mut bytes: Bytes, stored: &mut Option<Stored>) -> Result<()> {
    ensure!(bytes.starts_with(FORMAT), "it is not a snapshot in a format that this release reads");
    bytes.advance(FORMAT.len());
    let mut assembly = Some(Assembly::default());
    while !bytes.is_empty() || assembly.is_some() {
        let update: Update = unframe(&mut bytes)?;
        assembly.get_or_insert_default().push(&update.entries)?;
        if let Some(seal) = update.seal {
            let delta = assembly.take().unwrap_or_default().finish();
            let bans =
                Versioned::updated(stored.as_ref().map(|stored| &stored.bans), &delta, &seal)?;
            let policy = seal
                .policy
                .or_else(|| Some(stored.as_ref()?.policy.clone()))
                .context("it has no policy")?;
            *stored = Some(Stored { bans, policy });
        }
    }
    Ok(())
}

/// Replaces the file in one step, and returns it open for `append`.
pub fn rewrite(path: &Path, content: &Content) -> io::Result<File> {
    let draft = path.with_extension("new");
    let written = match content {
        Content::Snapshot(Stored { bans, policy }) => {
            let seal = Seal {
                version: Some(bans.version.clone()),
                digest: bans.blacklist.digest(),
                policy: Some(policy.clone()),
                ..Seal::default()
            };
            write_whole(&draft, FORMAT, sealed(snapshot_chunks(&bans.blacklist), seal))
        }
        Content::Ahead(ahead) => {
            write_whole(&draft, AHEAD_FORMAT, ahead.iter().map(|ahead| ahead.notice.clone()))
        }
    };
    if written.is_err() {
        let _ = fs::remove_file(&draft);
    }
    let file = written?;
    fs::rename(&draft, path)?;
    path.parent().map(File::open).transpose()?.iter().try_for_each(File::sync_all)?;
    Ok(file)
}

fn write_whole(
    path: &Path,
    format: &[u8],
    messages: impl Iterator<Item = impl Message>,
) -> io::Result<File> {
    let mut file = BufWriter::new(File::create(path)?);
    let mut framed = format.to_vec();
    for message in messages {
        frame(&message, &mut framed);
        file.write_all(&framed)?;
        framed.clear();
    }
    let file = file.into_inner()?;
    file.sync_all()?;
    Ok(file)
}

/// What fails is taken back, so the file stays whole and a full disk gets its room again.
pub fn append(mut file: &File, frames: &[u8]) -> io::Result<()> {
    let before = file.metadata()?.len();
    file.write_all(frames)
        .and_then(|()| file.sync_data())
        .inspect_err(|_| drop(file.set_len(before)))
}

#[cfg(test)]
mod tests {

    use sidegate_shared::{
        blacklist::{Blacklist, Delta},
        table::Table,
        target::Target,
        time::Expiry,
    };

    use super::*;

    #[test]
    fn a_file_with_any_byte_changed_or_cut_off_is_reported_and_never_read_as_a_shorter_list() {
        let mut delta = Delta::default();
        delta[0] = Table::from_sorted((0..20).map(|n| (Target::V4(n, n), Some(Expiry::NEVER))));
        let bans = Versioned {
            version: Version::default(),
            blacklist: Blacklist::default().apply(&delta),
        };
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("snapshot");
        rewrite(
            &path,
            &Content::Snapshot(Stored { bans: bans.clone(), policy: Policy::default() }),
        )
        .unwrap();
        assert_eq!(read(&path).0.unwrap().bans.blacklist.digest(), bans.blacklist.digest());

        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 0x40;
            for damaged in [changed, whole[..at].to_vec()] {
                let mut stored = None;
                assert!(
                    replay(damaged.into(), &mut stored).is_err() && stored.is_none(),
                    "byte {at}"
                );
            }
        }
    }
}
