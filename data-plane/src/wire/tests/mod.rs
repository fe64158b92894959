//! Shows that a message is framed one way: however it is split, and by whoever reads it after us.

mod differential;
mod messages;
mod reader;

use self::{
    messages::messages,
    reader::{Kind, read},
};
use super::Flaw;

const KINDS: [Kind; 2] = [Kind::Request, Kind::Answer];

#[test]
fn a_message_reads_the_same_wherever_it_is_split() {
    for kind in KINDS {
        let mut accepted = 0;
        for input in messages(kind, 1, 400) {
            let whole = read(kind, [&input[..]]).ok();
            assert_eq!(read(kind, input.chunks(1)).ok(), whole, "{}", input.escape_ascii());
            for at in 1..input.len() {
                let split = read(kind, [&input[..at], &input[at..]]).ok();
                assert_eq!(split, whole, "at {at} of {}", input.escape_ascii());
            }
            accepted += usize::from(whole.is_some());
        }
        assert!((150..350).contains(&accepted), "{accepted} of the {kind:?}s were accepted");
    }
}

#[test]
fn what_was_written_reads_as_itself() {
    for kind in KINDS {
        for first in messages(kind, 2, 5000).filter_map(|input| read(kind, [&input[..]]).ok()) {
            let second = read(kind, [&first.written[..]]).unwrap();
            assert_eq!((&second.written, second.length), (&first.written, first.written.len()));
            assert_eq!(second.body, first.body);
        }
    }
}

#[test]
fn a_message_that_could_be_framed_in_two_ways_is_refused() {
    let chunked = |body: &str| format!("Transfer-Encoding: chunked\r\n\r\n{body}");
    let heads = [
        ("Content-Length: 5\r\nTransfer-Encoding: chunked", Flaw::Length),
        ("Content-Length: 1\r\nContent-Length: 2", Flaw::Length),
        ("Content-Length: +1", Flaw::Length),
        ("Content-Length: 1 1", Flaw::Length),
        ("Content-Length:", Flaw::Length),
        ("Content-Length: 9223372036854775808", Flaw::Length),
        ("Transfer-Encoding: chunked, gzip", Flaw::Length),
        ("Transfer-Encoding: xchunked", Flaw::Length),
        ("Transfer-Encoding: gzip, chunked", Flaw::Coding),
        ("Content-Length : 5", Flaw::Syntax),
        ("A: b\r\n Content-Length: 5", Flaw::Syntax),
        ("A: b\rContent-Length: 5", Flaw::Syntax),
        ("A: b\0", Flaw::Syntax),
        (&"A: b\r\n".repeat(501), Flaw::TooLarge),
        (&format!("Connection: {}", "a,".repeat(40)), Flaw::TooLarge),
    ]
    .map(|(lines, flaw)| (format!("{lines}\r\n\r\n0\r\n\r\n"), flaw));
    let bodies = [
        "\r\n\r\n",
        "0x1\r\na\r\n0\r\n\r\n",
        "-1\r\na\r\n0\r\n\r\n",
        " 1\r\na\r\n0\r\n\r\n",
        "1\na\r\n0\r\n\r\n",
        "1;x\nb\r\na\r\n0\r\n\r\n",
        "1\r\nab\r\n0\r\n\r\n",
        "1\r\na\n0\r\n\r\n",
        "10000000000000001\r\na\r\n0\r\n\r\n",
        "0\r\n\nGET / HTTP/1.1\r\n\r\n",
        "0\r\nGET / HTTP/1.1\r\n\r\n",
        &format!("1;{}\r\na\r\n0\r\n\r\n", "x".repeat(5000)),
        &format!("0\r\nA: {}\r\n\r\n", "x".repeat(20_000)),
    ]
    .map(|body| (chunked(body), Flaw::Body));
    for (rest, flaw) in heads.into_iter().chain(bodies) {
        for (kind, start) in
            KINDS.into_iter().zip(["POST / HTTP/1.1\r\nHost: a", "HTTP/1.1 200 OK"])
        {
            let input = format!("{start}\r\n{rest}");
            assert_eq!(read(kind, [input.as_bytes()]), Err(Some(flaw)), "{input:?}");
        }
    }
    let old = format!("POST / HTTP/1.0\r\n{}", chunked("0\r\n\r\n"));
    assert_eq!(read(Kind::Request, [old.as_bytes()]), Err(Some(Flaw::Length)));
}

#[test]
fn a_head_is_written_as_it_came_unless_that_has_two_readings() {
    for (input, written) in [
        (&b"GET /\xff\"<?a HTTP/1.1\r\nhOST:a\r\nB:\t1\r\nb: \xfe\r\n\r\n"[..], None),
        (b"GET /a#/../b HTTP/1.1\nHost: a \n\n", Some("GET /a HTTP/1.1\r\nHost: a\r\n\r\n")),
        (
            b"GET HTTP://u@b?c HTTP/1.0\r\nHost: a\r\n\r\n",
            Some("GET /?c HTTP/1.1\r\nHost: b\r\n\r\n"),
        ),
        (
            b"PUT / HTTP/1.1\r\nContent-Length: 01, 1\r\nHost: a\r\n\r\nx",
            Some("PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx"),
        ),
    ] {
        let found = read(Kind::Request, [input]).unwrap().written;
        assert_eq!(
            found.escape_ascii().to_string(),
            written.map_or(input, str::as_bytes).escape_ascii().to_string()
        );
    }
}
