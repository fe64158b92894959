//! Makes messages: sound ones in many spellings, and the same with the faults that smuggling is made of.

use fastrand::Rng;

use super::reader::Kind;

const BODIES: [&str; 5] =
    ["", "a", "hello, world", "0\r\n\r\n", "GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n"];
const FIELDS: [&str; 6] =
    ["Accept: */*", "x-a:b", "X-B: \t c d \t", "Empty:", "Cookie: a=\"é\"", "Content_Length: 3"];
const INSERTS: [&[u8]; 22] = [
    b"\r",
    b"\n",
    b"\r\n",
    b" ",
    b"\t",
    b"\0",
    b"\x0b",
    b"\xff",
    b":",
    b",",
    b";",
    b"0",
    b"1",
    b"f",
    b"+",
    b"-",
    b"#",
    b"\r\n ",
    b"\r\nContent-Length: 0",
    b"\r\nContent-Length: 5",
    b"\r\nTransfer-Encoding: chunked",
    b"\r\nTransfer-Encoding: identity",
];

pub fn messages(kind: Kind, seed: u64, count: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut random = Rng::with_seed(seed);
    (0..count).map(move |_| {
        let mut message = sound(kind, &mut random).into_bytes();
        for _ in 0..random.usize(..3) {
            mutate(&mut message, &mut random);
        }
        message
    })
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn sound(kind: Kind, random: &mut Rng) -> String {
    let starts: &[&str] = match kind {
        Kind::Request => &[
            "POST /a?b=c HTTP/1.1",
            "GET /é HTTP/1.1",
            "PUT http://b/c HTTP/1.1",
            "DELETE /%41 HTTP/1.0",
        ],
        Kind::Answer => &[
            "HTTP/1.1 200 OK",
            "HTTP/1.1 404 ",
            "HTTP/1.1 500",
            "HTTP/1.0 200 Très bien",
            "HTTP/1.1 204 No",
            "HTTP/1.1 304 No",
        ],
    };
    let start = pick(random, starts);
    let mut lines = vec!["Host: a".to_owned()];
    lines.extend(FIELDS.into_iter().filter(|_| random.u8(..3) == 0).map(str::to_owned));
    let mut body = pick(random, &BODIES).to_owned();
    match random.u8(..5) {
        0 => {}
        1 | 2 if !start.contains("/1.0") => {
            lines.push(
                pick(random, &["Transfer-Encoding: chunked", "transfer-encoding:Chunked "])
                    .to_owned(),
            );
            body = in_chunks(&body, random);
        }
        _ => {
            let length =
                pick(random, &["Content-Length: N", "content-length:00N", "Content-Length: N, N"]);
            lines.push(length.replace('N', &body.len().to_string()));
        }
    }
    random.shuffle(&mut lines);
    let end = pick(random, &["\r\n", "\r\n", "\n"]);
    format!("{start}{end}{}{end}{end}{body}", lines.join(end))
}

fn in_chunks(mut body: &str, random: &mut Rng) -> String {
    let mut chunks = String::new();
    while !body.is_empty() {
        let (chunk, rest) = body.split_at(random.usize(1..=body.len()));
        let (zeros, extension) =
            (pick(random, &["", "000"]), pick(random, &["", "", ";a", " ;a=\"b;c\""]));
        chunks += &format!("{zeros}{:X}{extension}\r\n{chunk}\r\n", chunk.len());
        body = rest;
    }
    chunks + pick(random, &["0\r\n\r\n", "00;a\r\n\r\n", "0\r\nX-Sum: 1\r\nX-More:2 \r\n\r\n"])
}

/// Most changes go where a line or a name ends, since that is where readers differ.
fn mutate(message: &mut Vec<u8>, random: &mut Rng) {
    let anywhere = random.usize(..message.len());
    let seam = message[anywhere..].iter().position(|byte| b"\r\n:".contains(byte));
    let at = anywhere + seam.filter(|_| random.u8(..4) > 0).unwrap_or(0);
    match random.u8(..4) {
        0 => drop(message.remove(at)),
        1 => message[at] = random.u8(..),
        _ => drop(message.splice(at..at, pick(random, &INSERTS).iter().copied())),
    }
}
