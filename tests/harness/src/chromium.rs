//! Headless Chromium, driven over WebDriver.

use std::{net::SocketAddr, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    http::{Connection, request},
    process::{Process, free_address},
    wait::eventually,
};

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

pub struct Chromium {
    driver: SocketAddr,
    session: String,
    _process: Process,
    _folder: TempDir,
}

impl Chromium {
    pub fn start() -> Self {
        let (driver, folder) = (free_address(), tempfile::tempdir().unwrap());
        let process = Process::listening(
            Command::new("chromedriver").arg(format!("--port={}", driver.port())),
            &folder.path().join("log"),
            driver,
        );
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --no-proxy-server";
        let mut arguments: Vec<_> = flags.split(' ').map(str::to_owned).collect();
        arguments.extend([
            format!("--user-data-dir={}/profile", folder.path().display()),
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".to_owned(),
        ]);
        arguments.extend(rustix::process::geteuid().is_root().then(|| "--no-sandbox".to_owned()));
        let mut browser =
            Self { driver, session: String::new(), _process: process, _folder: folder };
        let created = browser.call("POST", "", json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": arguments } } } }));
        browser.session = format!("/{}", created["sessionId"].as_str().unwrap());
        browser
    }

    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let (target, body) = (
            format!("/session{}{path}", self.session),
            if method == "GET" { String::new() } else { body.to_string() },
        );
        let answer = Connection::open(self.driver).send(request(
            method,
            &target,
            &[&format!("Host: {}", self.driver)],
            &body,
        ));
        assert_eq!(answer.status(), 200, "{path}: {}", answer.text());
        serde_json::from_slice::<Value>(&answer.body).unwrap()["value"].take()
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.call(
            "POST",
            "/execute/sync",
            json!({ "script": format!("return {expression}"), "args": [] }),
        )
    }

    pub fn type_keys(&self, keys: &str) {
        let strokes: Vec<_> = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })))
            .collect();
        self.call(
            "POST",
            "/actions",
            json!({ "actions": [{ "type": "key", "id": "keyboard", "actions": strokes }] }),
        );
    }

    /// Presses Tab until the focus is on an element that matches.
    #[track_caller]
    pub fn tab_to(&self, selector: &str) {
        eventually(&format!("Tab reaches {selector}"), || {
            self.type_keys(TAB);
            self.evaluate(&format!("document.activeElement.matches({selector:?})")) == true
        });
    }

    #[track_caller]
    pub fn await_text(&self, text: &str) {
        eventually(&format!("the page shows {text:?}"), || {
            self.evaluate("document.body.innerText").as_str().unwrap().contains(text)
        });
    }

    pub fn resize(&self, width: u32, height: u32) {
        let size =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.call(
            "POST",
            "/goog/cdp/execute",
            json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": size }),
        );
    }
}
