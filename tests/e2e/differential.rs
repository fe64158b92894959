//! Sends the same ordinary requests through nginx and through Sidegate, and compares what the upstream and the client see.
//!
//! What `comparable` leaves out is listed in docs/from-nginx.md.

use fastrand::Rng;
use sidegate_harness::{
    http::{Connection, Message},
    nginx::Nginx,
    process::free_address,
    upstream::{Call, Upstream},
};

use crate::setup::Site;

const TARGETS: [&str; 14] = [
    "/",
    "/a/b.html",
    "/a?x=1&y=%20z",
    "/a%2Fb",
    "/%E4%B8%AD",
    "//a//b/",
    "/a/./b/../c",
    "/a;jsessionid=1?b",
    "/a?",
    "/a?b=[1]&c={2}|3",
    "/~user/+x,y@z",
    "/a?next=http://b/c?d",
    "/caf\u{e9}?q=\u{e9}",
    "http://other.example/absolute?x",
];

const REQUEST_HEADERS: [&str; 16] = [
    "Accept: text/html,*/*;q=0.8",
    "Accept-Encoding: gzip, br",
    "Accept-Language: en",
    "Authorization: Bearer abc",
    "Cookie: a=1; b=2",
    "If-None-Match: \"v1\"",
    "Range: bytes=0-9",
    "Origin: https://shop.example",
    "X-Repeated: 1",
    "X-Repeated: 2",
    "x-LOWER:   padded  ",
    "X-Empty:",
    "X-Name: caf\u{e9}",
    "Keep-Alive: timeout=5",
    "traceparent: 00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
    "Proxy-Authorization: Basic eA==",
];

const RESPONSE_HEADERS: [&str; 11] = [
    "Content-Type: application/json",
    "Set-Cookie: a=1; Path=/",
    "Set-Cookie: b=2; Expires=Wed, 21 Oct 2099 07:28:00 GMT",
    "Location: /next?a=1",
    "ETag: \"v1\"",
    "Cache-Control: max-age=60",
    "Vary: Accept",
    "Vary: Cookie",
    "Content-Encoding: gzip",
    "X-Name: caf\u{e9}",
    "Keep-Alive: timeout=5",
];

const STATUSES: [&str; 12] = [
    "200 OK",
    "200 OK",
    "200 Fine",
    "201 Created",
    "204 No Content",
    "302 Found",
    "304 Not Modified",
    "404 Not Found",
    "418 Teapot",
    "500 Internal Server Error",
    "503 Service Unavailable",
    "599 Odd",
];

fn some_of(random: &mut Rng, lines: &[&str]) -> String {
    lines.iter().filter(|_| random.u8(..3) == 0).map(|line| format!("{line}\r\n")).collect()
}

/// The header line that frames a random body, and the body as it is sent.
fn framed_body(random: &mut Rng, chunked: bool) -> (String, Vec<u8>) {
    let body: Vec<_> =
        (0..random.choice([0, 1, 100, 5000, 200_000]).unwrap()).map(|_| random.u8(..)).collect();
    if !chunked {
        return (format!("Content-Length: {}\r\n", body.len()), body);
    }
    let chunks = body
        .chunks(random.usize(50..9000))
        .flat_map(|chunk| [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    ("Transfer-Encoding: chunked\r\n".to_owned(), chunks.chain(*b"0\r\n\r\n").collect())
}

fn make_request(seed: u64) -> Vec<u8> {
    let mut random = Rng::with_seed(seed);
    let method = random
        .choice([
            "GET", "GET", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND",
        ])
        .unwrap();
    let (target, version) =
        (random.choice(TARGETS).unwrap(), if random.u8(..6) == 0 { "1.0" } else { "1.1" });
    let host = if target.starts_with("http:") {
        "other.example"
    } else {
        random.choice(["shop.example", "Shop.Example:8090", "[::1]:80"]).unwrap()
    };
    let (has_body, chunked) =
        (method.starts_with('P') || random.u8(..8) == 0, version == "1.1" && random.bool());
    let (framing, body) =
        if has_body { framed_body(&mut random, chunked) } else { Default::default() };
    let head = format!(
        "{method} {target} HTTP/{version}\r\nHost: {host}\r\nX-Seed: {seed}\r\n{}{framing}\r\n",
        some_of(&mut random, &REQUEST_HEADERS)
    );
    [head.into_bytes(), body].concat()
}

fn answer(call: &mut Call<'_>) -> std::io::Result<()> {
    let mut random =
        Rng::with_seed(!call.request.header("x-seed").unwrap().parse::<u64>().unwrap());
    let (status, style) = (random.choice(STATUSES).unwrap(), random.u8(..5));
    let (bodiless, until_close) =
        (status.starts_with("204") || status.starts_with("304"), style == 0);
    let (framing, body) =
        if bodiless { Default::default() } else { framed_body(&mut random, style == 1) };
    let (version, framing) = if until_close { ("1.0", "") } else { ("1.1", framing.as_str()) };
    call.write(format!(
        "HTTP/{version} {status}\r\n{}{framing}\r\n",
        some_of(&mut random, &RESPONSE_HEADERS)
    ))?;
    if !call.request.first_line.starts_with("HEAD") {
        call.write(body)?;
    }
    if until_close { call.hang_up() } else { Ok(()) }
}

/// Drops the framing, the order of different headers, and what each proxy says about itself.
fn comparable(mut message: Message, keep_length: bool) -> Message {
    let own = ["connection", "transfer-encoding", "date", "server", "x-request-id"];
    message.headers.retain(|(name, _)| {
        !own.contains(&name.as_str()) && (keep_length || name != "content-length")
    });
    message.headers.sort_by_key(|(name, _)| name.clone());
    if message.first_line.starts_with("HTTP/1.0") {
        message.first_line.replace_range(..8, "HTTP/1.1");
    }
    message
}

#[test]
fn ordinary_requests_pass_as_they_do_through_nginx() {
    let (site, front) = (Site::before(Upstream::new(answer), ""), free_address());
    let _nginx = Nginx::start(
        front,
        &format!(
            "server {{ listen {front}; location / {{
               proxy_pass http://{}; proxy_http_version 1.1; proxy_redirect off;
               proxy_set_header Host $http_host; proxy_set_header X-Real-IP $remote_addr; proxy_set_header X-Forwarded-For $remote_addr;
               proxy_set_header X-Forwarded-Proto $scheme; proxy_set_header X-Forwarded-Host $http_host; }} }}",
            site.app.address
        ),
    );
    for seed in 0..1500 {
        let request = make_request(seed);
        let [expected, actual] = [front, site.sidecar.address].map(|proxy| {
            let answer = Connection::open(proxy).send(&request);
            let sized = !request.windows(17).any(|window| window == b"Transfer-Encoding");
            [comparable(site.app.last(), sized), comparable(answer, true)]
        });
        for (expected, actual) in expected.iter().zip(&actual) {
            assert_eq!(
                (&actual.first_line, &actual.headers),
                (&expected.first_line, &expected.headers),
                "seed {seed}"
            );
            assert!(actual.body == expected.body, "seed {seed}: the bodies differ");
        }
    }
}
