//! NTLM and Negotiate, which log in a connection.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use sidegate_harness::{
    fleet::{Node, control, shop},
    upstream::Upstream,
    wait::{eventually, throughout},
};

/// Counts a connection that was logged in once it is closed.
struct Login(String, Arc<AtomicUsize>);

impl Drop for Login {
    fn drop(&mut self) {
        self.1.fetch_add(1, SeqCst);
    }
}

/// As IIS does it: a challenge, its answer on the same connection, and no header after that.
fn server(closed: Arc<AtomicUsize>) -> Upstream {
    // Each connection has a thread of its own.
    thread_local!(static STATE: RefCell<(bool, Option<Login>)> = RefCell::default());
    Upstream::new(move |call| {
        let token = call.request.header("authorization").and_then(|value| value.split_once(' '));
        let user = STATE.with_borrow_mut(|(challenged, login)| {
            match token {
                Some((_, "hello")) => *challenged = true,
                Some((_, user)) if *challenged => {
                    *login = Some(Login(user.to_owned(), closed.clone()))
                }
                _ => {}
            }
            login.as_ref().map(|login| login.0.clone())
        });
        call.answer(if user.is_some() { 200 } else { 401 }, &user.unwrap_or_default())
    })
}

#[test]
fn a_connection_that_is_logged_in_serves_only_its_own_client() {
    let closed = Arc::new(AtomicUsize::new(0));
    let servers = [server(closed.clone()), server(closed.clone())];
    let control =
        control(&shop(&servers.each_ref().map(|app| app.address), "balance = 'round_robin'"));
    let sidecar = Node::sidecar_with(&control.url(), &["--workers", "1"]).ready();
    for (round, scheme) in ["NTLM", "Negotiate", "ntlm"].into_iter().enumerate() {
        let mut alice = sidecar.connect();
        let from = "X-Forwarded-For: 192.0.2.1";
        let handshake = ["hello", "alice"].map(|token| {
            alice.get("/", &[from, &format!("Authorization: {scheme} {token}")]).status()
        });
        assert_eq!(handshake, [401, 200]);
        throughout(0.8, "no other connection is hers", || sidecar.status_for("192.0.2.1") == 401);
        assert_eq!([(); 2].map(|()| alice.get("/", &[from]).text()), ["alice", "alice"]);
        // A load balancer sends another client down the same connection.
        assert_eq!([(); 2].map(|()| alice.get_for("192.0.2.2", "/").status()), [401, 401]);
        drop(alice);
        eventually("it closes with hers", || closed.load(SeqCst) == round + 1);
    }
}
