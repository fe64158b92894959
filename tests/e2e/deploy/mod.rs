//! What is in `deploy/`, and the manual's commands, each checked by the tool that reads it and then run.

mod cluster;
mod compose;
mod container;
mod credentials;
mod examples;
mod image;
mod kubelet;
mod kubernetes;
mod manual;
mod monitoring;
mod release;
mod systemd;
mod vms;

use std::path::{Path, PathBuf};

use serde_json::Value;

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

/// Nothing if the value is missing.
fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn words(list: &Value) -> Vec<String> {
    items(list).map(|word| text(word).to_owned()).collect()
}
