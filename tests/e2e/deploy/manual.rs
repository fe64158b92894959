//! Takes code blocks out of the manual, and runs them as a reader would.

use std::{
    env,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use sidegate_harness::fleet::sidegate;
use tempfile::TempDir;

use super::{read, repository};

/// What stands under a heading of any level, up to the next of the second level.
#[track_caller]
pub fn section(page: &str, heading: &str) -> String {
    let page = read(page);
    let (_, rest) = page.split_once(&format!("# {heading}\n")).unwrap();
    rest.split("\n## ").next().unwrap().to_owned()
}

#[track_caller]
pub fn blocks(page: &str, heading: &str, language: &str) -> Vec<String> {
    let (section, fence) = (section(page, heading), format!("```{language}\n"));
    section.split(&fence).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

/// The section's only block in that language.
#[track_caller]
pub fn block(page: &str, heading: &str, language: &str) -> String {
    let [only] = blocks(page, heading, language).try_into().unwrap();
    only
}

pub fn binary() -> PathBuf {
    sidegate().get_program().into()
}

/// A reader's working folder and home, with `deploy/` in it.
pub fn workplace() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    symlink(repository("deploy"), folder.path().join("deploy")).unwrap();
    folder
}

/// It stops at the first failure, and has `sidegate` on its path but none of the caller's settings.
pub fn shell(folder: &Path, script: &str) -> Command {
    let path = format!("{}:{}", binary().parent().unwrap().display(), env::var("PATH").unwrap());
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script]).current_dir(folder);
    command.env_clear().env("PATH", path).env("HOME", folder);
    command
}
