//! Sidegate and three peers, each doing the same job: a million bans, a limit for each address, and ip-hash over three upstreams.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    process::Command,
};

use sidegate_harness::{
    certificates::{Authority, Pair},
    fleet::{Node, control, shop},
    grpc,
    http::Connection,
    nginx,
    process::{Process, free_address, wrapped},
    redis::Redis,
    wait::eventually,
};
use tempfile::TempDir;

use crate::setting;

pub const PROXY_CORE: [&str; 3] = ["taskset", "-c", "0"];
pub const LOAD_CORE: [&str; 3] = ["taskset", "-c", "1"];
pub const LUA_MODULES: &str = "load_module /usr/lib/nginx/modules/ndk_http_module.so; load_module /usr/lib/nginx/modules/ngx_http_lua_module.so;";
pub const LIMIT: &str = "[[services.shop.limits]]\nname = \"each\"\nrate = \"1000000/s\"\n";
pub const NAMES: [&str; 4] = ["Sidegate", "nginx, static list", "nginx + Lua", "HAProxy"];

pub struct Peer<'a> {
    pub plain: SocketAddr,
    pub tls: SocketAddr,
    pub process: &'a Process,
}

pub struct Bench {
    pub banned: Vec<String>,
    pub folder: TempDir,
    pub redis: Redis,
    pub control: Node,
    pub sidecar: Node,
    pub upstreams: [SocketAddr; 3],
    others: Vec<Process>,
    /// Plain and TLS, in the order of `NAMES`.
    addresses: [(SocketAddr, SocketAddr); 4],
    _origin: Process,
    _authority: Authority,
}

impl Bench {
    pub fn start() -> Self {
        let (folder, authority, redis) =
            (tempfile::tempdir().unwrap(), Authority::default(), Redis::start());
        let (identity, banned) =
            (authority.issue("shop.example"), grpc::addresses(0..setting("BENCH_BANS", 1_000_000)));
        // The Lua recipe has a set of its own, so that each side's changes cause only its own work.
        ["deny:ips", "lua:ips"].iter().for_each(|key| redis.add_all(key, &banned));
        redis.call("MSET deny:tag 1 lua:tag 1");
        let path = |name: &str| folder.path().join(name);
        let start_nginx = |name: &str, core: &[&str], address, modules: &str, http: &str| {
            fs::create_dir(path(name)).unwrap();
            Process::listening(
                &mut wrapped(core, &nginx::command(&path(name), modules, http)),
                &path(&format!("{name}.log")),
                address,
            )
        };

        let upstreams = [(); 3].map(|()| free_address());
        fs::write(path("large"), vec![b'x'; 1 << 20]).unwrap();
        let listens: String =
            upstreams.iter().map(|address| format!("listen {address} backlog=4096;")).collect();
        let page = "x".repeat(1024);
        let site = format!(
            "server {{ {listens} keepalive_requests 100000000; default_type text/html; sendfile on;
               location / {{ return 200 '{page}'; }} location /chunked {{ ssi on; return 200 '{page}'; }} location /large {{ root {}; }} }}",
            folder.path().display()
        );
        let origin = start_nginx("origin", &LOAD_CORE, upstreams[0], "", &site);

        let policy = format!(
            "{LIMIT}[redis]\nurl = \"{}\"\n[[blacklist.redis_sets]]\nkey = \"deny:ips\"\ntag_key = \"deny:tag\"",
            redis.url()
        );
        let (control, mut addresses) = (
            control(&shop(&upstreams, &policy)),
            [(); 4].map(|()| (free_address(), free_address())),
        );
        let sidecar = Node::sidecar(&control.url(), |mut command, _| {
            command.args([
                "--workers",
                "1",
                "--tls-cert",
                &identity.cert,
                "--tls-key",
                &identity.key,
                "--plain-listen",
                &addresses[0].0.to_string(),
            ]);
            wrapped(&PROXY_CORE, &command)
        });
        addresses[0].1 = sidecar.address;

        let mut sorted: Vec<Ipv4Addr> =
            banned.iter().map(|address| address.parse().unwrap()).collect();
        sorted.sort_unstable();
        fs::write(
            path("geo.conf"),
            sorted.iter().map(|address| format!("{address}-{address} 1;\n")).collect::<String>(),
        )
        .unwrap();
        let geo =
            format!("geo $banned {{ ranges; default 0; include {}; }}", path("geo.conf").display());
        let geo =
            nginx_proxy(addresses[1], &upstreams, &identity, &geo, "if ($banned) { return 403; }");
        let start_geo = || start_nginx("geo", &PROXY_CORE, addresses[1].0, "", &geo);
        let static_nginx = start_geo();
        // The first start compiles the list into a binary file, which later ones load.
        drop(static_nginx);
        fs::remove_dir_all(path("geo")).unwrap();

        let check = "access_by_lua_block { if ngx.shared.bans:get(ngx.var.remote_addr) then return ngx.exit(403) end }";
        let lua = nginx_proxy(
            addresses[2],
            &upstreams,
            &identity,
            &lua_recipe(redis.address, banned.len()),
            check,
        );

        fs::write(path("bans.acl"), banned.join("\n") + "\n").unwrap();
        fs::write(
            path("haproxy.pem"),
            [&identity.cert, &identity.key].map(|file| fs::read_to_string(file).unwrap()).concat(),
        )
        .unwrap();
        fs::write(path("haproxy.cfg"), haproxy(addresses[3], &upstreams)).unwrap();
        let mut haproxy =
            wrapped(&PROXY_CORE, Command::new("haproxy").args(["-db", "-f", "haproxy.cfg"]));
        let others = vec![
            start_geo(),
            start_nginx("lua", &PROXY_CORE, addresses[2].0, LUA_MODULES, &lua),
            Process::listening(
                haproxy.current_dir(folder.path()),
                &path("haproxy.log"),
                addresses[3].0,
            ),
        ];

        let bench = Self {
            banned,
            folder,
            redis,
            control,
            sidecar: sidecar.ready(),
            upstreams,
            others,
            addresses,
            _origin: origin,
            _authority: authority,
        };
        for (name, peer) in NAMES.iter().zip(bench.peers()) {
            let status = |client: &str| Connection::open(peer.plain).get_for(client, "/").status();
            eventually(&format!("{name} has the list"), || {
                bench
                    .banned
                    .iter()
                    .step_by(bench.banned.len() / 100)
                    .all(|client| status(client) == 403)
            });
            assert_eq!(status("192.0.2.1"), 200, "{name}");
        }
        bench
    }

    pub fn peers(&self) -> Vec<Peer<'_>> {
        let processes = [&self.sidecar.process].into_iter().chain(&self.others);
        self.addresses
            .iter()
            .zip(processes)
            .map(|(&(plain, tls), process)| Peer { plain, tls, process })
            .collect()
    }
}

fn nginx_proxy(
    (plain, tls): (SocketAddr, SocketAddr),
    upstreams: &[SocketAddr],
    identity: &Pair,
    list: &str,
    check: &str,
) -> String {
    let servers: String = upstreams.iter().map(|address| format!("server {address};")).collect();
    format!(
        "{list}
         limit_req_zone $binary_remote_addr zone=each:16m rate=1000000r/s;
         upstream apps {{ ip_hash; {servers} keepalive 256; keepalive_requests 100000000; }}
         server {{
           listen {plain} backlog=4096; listen {tls} ssl http2 backlog=4096; keepalive_requests 100000000;
           ssl_certificate {}; ssl_certificate_key {}; ssl_protocols TLSv1.2 TLSv1.3; ssl_ecdh_curve X25519;
           set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For;
           proxy_http_version 1.1; proxy_set_header Connection ''; proxy_set_header Host $host;
           proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for; proxy_set_header X-Forwarded-Proto $scheme;
           limit_req zone=each burst=1000000 nodelay;
           location / {{ {check} proxy_pass http://apps; }}
           location /large {{ {check} proxy_pass http://apps; proxy_buffering off; proxy_buffer_size 256k; proxy_buffers 4 256k; }}
         }}",
        identity.cert, identity.key
    )
}

/// The common recipe: poll a tag each second, and when it changes, empty a shared dict and fill it again.
fn lua_recipe(redis: SocketAddr, entries: usize) -> String {
    format!(
        "lua_shared_dict bans {}m;
         init_worker_by_lua_block {{
           local redis, bans, loaded = require 'nginx.redis', ngx.shared.bans, nil
           local function poll()
             local connection = redis:new()
             connection:set_timeout(60000)
             if connection:connect('127.0.0.1', {}) then
               local tag = connection:get('lua:tag')
               if tag ~= loaded then
                 local members = connection:smembers('lua:ips')
                 bans:flush_all()
                 for _, address in ipairs(members) do bans:set(address, true) end
                 loaded = tag
               end
               connection:set_keepalive()
             end
             ngx.timer.at(1, poll)
           end
           ngx.timer.at(0, poll)
         }}",
        entries / 6500 + 8,
        redis.port()
    )
}

fn haproxy((plain, tls): (SocketAddr, SocketAddr), upstreams: &[SocketAddr]) -> String {
    let servers: String = upstreams
        .iter()
        .map(|address| format!("  server s{} {address}\n", address.port()))
        .collect();
    format!(
        "global
  nbthread 1
  maxconn 9500
  maxpipes 200
  tune.pipesize 1048576
defaults
  mode http
  timeout connect 3s
  timeout client 10m
  timeout server 30s
  option splice-response
frontend shop
  bind {plain}
  bind {tls} ssl crt haproxy.pem alpn h2,http/1.1 curves X25519
  stick-table type ip size 256k expire 10s store http_req_rate(1s)
  http-request set-src req.hdr_ip(x-forwarded-for,-1) if {{ src 127.0.0.1 }}
  http-request deny if {{ src -n -f bans.acl }}
  http-request track-sc0 src
  http-request deny deny_status 429 if {{ sc_http_req_rate(0) gt 1000000 }}
  http-request set-header X-Forwarded-Proto %[ssl_fc,iif(https,http)]
  option forwardfor
  default_backend apps
backend apps
  balance source
  http-reuse always
{servers}"
    )
}
