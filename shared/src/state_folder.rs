//! The folder in which one process keeps its state.

use std::{
    fs::{DirBuilder, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use anyhow::{Context, Result, bail};
use rustix::fs::{Access, access};

/// Creates a folder that only this account can enter.
pub fn create(folder: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.and_then(|()| Ok(access(folder, Access::WRITE_OK)?)).with_context(|| {
        format!(
            "cannot write in {}; mend its permissions, or choose another --state-dir",
            folder.display()
        )
    })
}

/// Keeps other processes out of the folder until the result is dropped.
pub fn lock(folder: &Path) -> Result<File> {
    create(folder)?;
    let file = File::open(folder).with_context(|| format!("cannot open {}", folder.display()))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            bail!(
                "another sidegate process is using {}; stop it, or give this one its own --state-dir",
                folder.display()
            )
        }
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {}", folder.display()))
        }
    }
}
