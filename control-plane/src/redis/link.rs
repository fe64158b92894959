//! One connection to wherever the primary is now: standalone, behind Sentinel, or a cluster.

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind,
    FromRedisValue, IntoConnectionInfo, RedisError, RedisResult, TlsCertificates,
    aio::MultiplexedConnection, cluster_async::ClusterConnection, io::tcp::TcpSettings,
};
use sidegate_proto::connect::Secret;

use super::{aliases::Aliases, sentinel};
use crate::config::RedisConfig;

pub(super) const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Link {
    pub(super) config: RedisConfig,
    /// Set by the first redirection. A proxy in front of a cluster sends none, and is used as one server.
    pub(super) clustered: AtomicBool,
    /// The cluster announces IP addresses, and its certificates have the name in the URL.
    pub(super) checks_nodes_by_name: AtomicBool,
    current: Mutex<Option<Connection>>,
    /// The last server that turned out to be a replica.
    demoted: Mutex<Option<ConnectionAddr>>,
    /// How many connections were made. Redis may have lost data before each.
    pub connections: AtomicU64,
}

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection, ConnectionAddr),
    Cluster(ClusterConnection),
}

pub fn timeouts() -> AsyncConnectionConfig {
    AsyncConnectionConfig::new()
        .set_connection_timeout(Some(TIMEOUT))
        .set_response_timeout(Some(TIMEOUT))
}

impl Link {
    pub fn new(config: RedisConfig) -> Self {
        Self {
            config,
            clustered: AtomicBool::new(false),
            checks_nodes_by_name: AtomicBool::new(false),
            current: Mutex::default(),
            demoted: Mutex::default(),
            connections: AtomicU64::new(0),
        }
    }

    /// These keys share a hash tag, so that one script can use them together.
    pub fn own_key(&self, name: &str) -> String {
        format!("{}:{{bans}}:{name}", self.config.prefix)
    }

    /// A key of ours in the same cluster slot as a user's key, so that what loses one loses both.
    pub fn marker_key(&self, key: &str) -> String {
        let slot = |text: &str| crc16::State::<crc16::XMODEM>::calculate(text.as_bytes()) % 16384;
        let tag =
            key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
        let wanted = slot(tag.filter(|tag| !tag.is_empty()).unwrap_or(key));
        let number =
            (0u32..).find(|number| slot(&number.to_string()) == wanted).unwrap_or_default();
        format!("{}:{{{number}}}:marker:{key}", self.config.prefix)
    }

    /// Safe to show: it holds no user or password.
    pub fn describe(&self) -> String {
        let address = self
            .config
            .url
            .as_str()
            .into_connection_info()
            .map(|info| info.addr().to_string())
            .unwrap_or_default();
        match (&*self.current.lock(), self.config.sentinels.is_empty()) {
            _ if self.clustered.load(Relaxed) => format!("Redis Cluster at {address}"),
            (_, true) => format!("Redis at {address}"),
            (Some(Connection::Single(_, primary)), false) => {
                format!("Redis at {primary}, through Sentinel")
            }
            (_, false) => "Redis through Sentinel".to_owned(),
        }
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let mut outcome = self.attempt(command).await;
        if matches!(code(&outcome), Some("MOVED" | "ASK")) {
            self.clustered.store(true, Relaxed);
            outcome = self.attempt(command).await;
        }
        // The client's errors repeat their cause, so only the outermost is kept.
        outcome.map_err(|error| match error.downcast_ref::<RedisError>() {
            Some(cause) => anyhow!("{}: {}", self.describe(), plain(cause)),
            None => error.context(self.describe()),
        })
    }

    /// A proxy may send a plain read to a replica that lags, but never a script.
    pub async fn get_from_primary<T: FromRedisValue>(&self, key: &str) -> Result<T> {
        self.query(&script("return redis.call('GET', KEYS[1])", &[key])).await
    }

    async fn attempt<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let current = self.current.lock().clone();
        let connection = match current {
            Some(connection) => connection,
            None => {
                let connection = tokio::time::timeout(TIMEOUT * 2, self.connect())
                    .await
                    .context("connecting timed out")??;
                self.connections.fetch_add(1, Relaxed);
                self.current.lock().insert(connection).clone()
            }
        };
        let outcome: RedisResult<T> = match connection {
            Connection::Single(mut connection, _) => command.query_async(&mut connection).await,
            Connection::Cluster(mut connection) => command.query_async(&mut connection).await,
        };
        // A demoted primary keeps its connections, so its refusals mean "connect again" too.
        let misplaced = |error: &RedisError| {
            error.code().is_none_or(|code| {
                matches!(code, "MOVED" | "ASK" | "READONLY" | "NOAUTH" | "MASTERDOWN")
            })
        };
        if outcome.as_ref().is_err_and(misplaced) {
            let left = self.current.lock().take();
            if let (Some(Connection::Single(_, address)), Err(error)) = (left, &outcome)
                && error.code() == Some("READONLY")
            {
                *self.demoted.lock() = Some(address);
            }
        }
        Ok(outcome?)
    }

    async fn connect(&self) -> Result<Connection> {
        if !self.clustered.load(Relaxed) && self.config.seeds.is_empty() {
            let info = self.primary().await?;
            let connection = self.dial(info.clone(), timeouts()).await?;
            return Ok(Connection::Single(connection, info.addr().clone()));
        }
        self.clustered.store(true, Relaxed);
        Ok(Connection::Cluster(self.connect_to_cluster().await?))
    }

    /// The URL with the password of its file, which is read anew for each connection.
    pub(super) fn settings(&self) -> Result<ConnectionInfo> {
        let info = self
            .config
            .url
            .as_str()
            .into_connection_info()?
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let mut settings = info.redis_settings().clone().set_skip_set_lib_name();
        if let Some(file) = &self.config.password_file {
            settings = settings.set_password(Secret::File(file.clone()).first()?);
        }
        Ok(info.set_redis_settings(settings))
    }

    pub(super) fn certificates(&self, info: &ConnectionInfo) -> Result<Option<TlsCertificates>> {
        if !matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
            return Ok(None);
        }
        let read = |file: &Option<PathBuf>| {
            file.as_ref()
                .map(|file| {
                    std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))
                })
                .transpose()
        };
        let identity = read(&self.config.cert_file)?.zip(read(&self.config.key_file)?);
        let client_tls =
            identity.map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
        Ok(Some(TlsCertificates { client_tls, root_cert: read(&self.config.ca_file)? }))
    }

    pub fn client(&self, info: ConnectionInfo) -> Result<Client> {
        Ok(match self.certificates(&info)? {
            Some(certificates) => Client::build_with_tls(info, certificates)?,
            None => Client::open(info)?,
        })
    }

    /// The server of the URL, or the one that the Sentinels name.
    async fn primary(&self) -> Result<ConnectionInfo> {
        let info = self.settings()?;
        if self.config.sentinels.is_empty() {
            return Ok(info);
        }
        let named = sentinel::most_named(self, &self.config.sentinels, host_of(&info)).await?;
        let current = self.current.lock().clone();
        let demoted = self.demoted.lock().clone();
        let candidates = named.into_iter().map(|(host, port)| moved_to(&info, host, port));
        let chosen = candidates.max_by_key(|candidate| {
            let is_current = matches!(&current, Some(Connection::Single(_, address)) if address == candidate.addr());
            (demoted.as_ref() != Some(candidate.addr()), is_current)
        });
        chosen.context("no Sentinel answers")
    }

    /// Leaves a server that Sentinel no longer names, though it may still take writes.
    pub async fn follow_sentinel(&self) {
        if !self.config.sentinels.is_empty()
            && let Ok(primary) = self.primary().await
        {
            self.current.lock().take_if(|current| matches!(current, Connection::Single(_, address) if address != primary.addr()));
        }
    }

    /// A connection of its own to one of `primaries`.
    pub async fn connect_to(
        &self,
        mut node: ConnectionInfo,
        mut config: AsyncConnectionConfig,
    ) -> Result<MultiplexedConnection> {
        if let ConnectionAddr::TcpTls { host, port, .. } = node.addr()
            && let Ok(address) = host.parse()
            && self.checks_nodes_by_name.load(Relaxed)
        {
            let address = SocketAddr::new(address, *port);
            let aliases = Aliases::new(host_of(&self.settings()?), [address].into_iter(), &[]);
            for (port, _) in aliases.all() {
                node = moved_to(&node, aliases.name.clone(), port);
            }
            config = config.set_dns_resolver(aliases);
        }
        self.dial(node, config).await
    }

    pub(super) async fn dial(
        &self,
        server: ConnectionInfo,
        config: AsyncConnectionConfig,
    ) -> Result<MultiplexedConnection> {
        Ok(self.client(server)?.get_multiplexed_async_connection_with_config(&config).await?)
    }

    /// For commands such as `SCAN`, which each primary answers for itself.
    pub async fn connect_to_primaries(&self) -> Result<Vec<MultiplexedConnection>> {
        let mut connections = Vec::new();
        for primary in self.primaries().await? {
            connections.push(self.connect_to(primary, timeouts()).await?);
        }
        Ok(connections)
    }

    /// Every primary, in a stable order.
    pub async fn primaries(&self) -> Result<Vec<ConnectionInfo>> {
        if self.clustered.load(Relaxed) {
            return self.cluster_primaries().await;
        }
        match self.current.lock().clone() {
            Some(Connection::Single(_, address)) => Ok(vec![self.settings()?.set_addr(address)]),
            _ => Err(anyhow!("not connected")),
        }
    }
}

/// Managed clusters want every key that a script touches to be named here.
pub fn script(body: &str, keys: &[&str]) -> Cmd {
    let mut command = redis::cmd("EVAL");
    command.arg(body).arg(keys.len()).arg(keys);
    command
}

/// Makes a Redis pattern match this text and nothing else.
pub fn glob_escaped(text: &str) -> String {
    text.chars().flat_map(|c| "*?[]\\".contains(c).then_some('\\').into_iter().chain([c])).collect()
}

pub(super) fn host_of(info: &ConnectionInfo) -> &str {
    match info.addr() {
        ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => host,
        _ => "",
    }
}

pub(super) fn moved_to(info: &ConnectionInfo, host: String, port: u16) -> ConnectionInfo {
    info.clone().set_addr(match info.addr().clone() {
        ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
            ConnectionAddr::TcpTls { host, port, insecure, tls_params }
        }
        _ => ConnectionAddr::Tcp(host, port),
    })
}

fn code<T>(outcome: &Result<T>) -> Option<&str> {
    outcome.as_ref().err()?.downcast_ref::<RedisError>()?.code()
}

/// Redis's own words where there are some, and what to check.
pub(super) fn plain(error: &RedisError) -> String {
    const CREDENTIALS: &str = "give them in the Redis URL, or the password in redis.password_file";
    match (error.kind(), error.code(), error.detail()) {
        (ErrorKind::AuthenticationFailed, ..) => {
            format!("the user or the password is wrong; {CREDENTIALS}")
        }
        (_, Some("NOAUTH"), _) => format!("it wants a password and perhaps a user; {CREDENTIALS}"),
        (_, Some(code), Some(detail)) => {
            format!("{code} {}", detail.split(" script: ").next().unwrap_or(detail))
        }
        (ErrorKind::Parse, ..) => {
            "what answers there is not Redis; check the URL's port".to_owned()
        }
        (ErrorKind::Io, ..) => format!(
            "{error}; check that it runs, and that its URL has the right address and scheme (redis:// or rediss://)"
        ),
        _ => error.to_string(),
    }
}
