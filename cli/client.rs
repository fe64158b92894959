//! Finds the active control plane among several, and calls it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use sidegate_proto::{
    admin_client::AdminClient,
    connect::{Bearer, Secret, control_url, describe, describe_connecting, describe_first_call},
};
use tokio::{task::JoinSet, time::timeout};
use tonic::{
    Code, Response, Status,
    service::interceptor::InterceptedService,
    transport::{Channel, Endpoint},
};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::flags::Common;

pub type Admin = AdminClient<InterceptedService<Channel, Bearer>>;

const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// Long enough for a standby to take over.
const TAKEOVER: Duration = Duration::from_secs(6);

/// Tries again while no control plane is active. Every call may be repeated without harm.
pub async fn call<T>(
    common: &Common,
    make: impl AsyncFn(Admin) -> Result<Response<T>, Status>,
) -> Result<T> {
    let (started, flags) = (Instant::now(), common.admin_flags());
    let secret = flags.find(common)?;
    loop {
        let channel = connect(common).await?;
        let bearer = secret.bearer().with_context(|| match flags.given() {
            Some(_) => "the admin token cannot be used".to_owned(),
            None => format!(
                "no admin token: {}, or give the control plane's --state-dir",
                flags.how_to_give()
            ),
        })?;
        let status = match make(
            AdminClient::with_interceptor(channel, bearer).max_decoding_message_size(64 << 20),
        )
        .await
        {
            Ok(response) => return Ok(response.into_inner()),
            Err(status) => status,
        };
        let broke = std::error::Error::source(&status).is_some();
        match status.code() {
            code if (code == Code::Unavailable || broke) && started.elapsed() < TAKEOVER => {
                tokio::time::sleep(Duration::from_millis(100)).await
            }
            Code::Unauthenticated => {
                let origin = match &secret {
                    Secret::File(path) => path.display().to_string(),
                    Secret::Given(_) => "--admin-token or its variable".to_owned(),
                };
                bail!("{} (from {origin}): {}", status.message(), flags.how_to_give())
            }
            _ if broke => bail!(
                "the connection broke, so a change may or may not be stored: {}",
                describe(&status)
            ),
            _ => bail!("{}", status.message()),
        }
    }
}

/// A control plane that answered and whether it is active, or why none did.
type Probed = Result<(Channel, bool), Vec<String>>;

async fn connect(common: &Common) -> Result<Channel> {
    let mut probes = JoinSet::new();
    for url in common.control.clone() {
        let (tls, named) = (common.client_tls(), control_url(&url)?);
        probes.spawn(async move {
            let mut probes = JoinSet::new();
            for endpoint in in_time(url.clone(), tls.at_each_address(&named)).await? {
                probes.spawn(in_time(url.clone(), probe(endpoint)));
            }
            best(probes).await
        });
    }
    best(probes).await.map(|(channel, _)| channel).map_err(|failures| {
        anyhow!("cannot reach a control plane ({}); start one with `sidegate up`, or check --control and its TLS flags", failures.iter().unique().join("; "))
    })
}

async fn in_time<T>(url: String, step: impl Future<Output = Result<T>>) -> Result<T, Vec<String>> {
    let outcome =
        timeout(PROBE_TIMEOUT, step).await.unwrap_or_else(|_| Err(anyhow!("it does not answer")));
    outcome.map_err(|error| vec![format!("{url}: {error:#}")])
}

/// The first control plane that says it is active, or else any that answers.
async fn best(mut probes: JoinSet<Probed>) -> Probed {
    let (mut inactive, mut failures) = (None, Vec::new());
    // Once one has answered, the others get only a moment more, since one of them may be frozen.
    while let Ok(Some(probed)) = timeout(
        if inactive.is_some() { Duration::from_millis(300) } else { PROBE_TIMEOUT * 3 },
        probes.join_next(),
    )
    .await
    {
        match probed.map_err(|error| vec![error.to_string()])? {
            Ok((channel, true)) => return Ok((channel, true)),
            Ok(answered) => inactive = Some(answered),
            Err(more) => failures.extend(more),
        }
    }
    inactive.ok_or(failures)
}

async fn probe(endpoint: Endpoint) -> Result<(Channel, bool)> {
    let channel = endpoint.connect().await.map_err(|error| anyhow!(describe_connecting(error)))?;
    let health = HealthClient::new(channel.clone())
        .check(HealthCheckRequest::default())
        .await
        .map_err(|status| anyhow!(describe_first_call(&status)))?;
    Ok((channel, health.into_inner().status() == ServingStatus::Serving))
}

/// Gathers up to `limit` items of a paged call, and says whether there are more.
pub async fn pages<T>(
    limit: usize,
    page: impl AsyncFn(u32, String) -> Result<(Vec<T>, String)>,
) -> Result<(Vec<T>, bool)> {
    let (mut items, mut token) = (Vec::new(), String::new());
    while items.len() < limit {
        let (more, next) = page((limit - items.len()).min(1000) as u32, token).await?;
        items.extend(more);
        if next.is_empty() {
            return Ok((items, false));
        }
        token = next;
    }
    Ok((items, true))
}
