//! The calls by which apps read their caches and have the hits counted.

use std::sync::Arc;

use sidegate_proto::{self as pb, cache_server::Cache};
use tonic::{Request, Response, Status};

use super::unavailable;
use crate::{
    auth::{Need, Tokens},
    redis::link::Link,
    role::Roles,
    sessions::entry::read_whole,
    stats::Stats,
};

pub struct CacheService {
    pub tokens: Arc<Tokens>,
    pub roles: Roles,
    pub stats: Arc<Stats>,
}

pub fn link(roles: &Roles) -> Result<Arc<Link>, Status> {
    roles.group().map(|group| group.link.clone()).ok_or_else(|| {
        Status::failed_precondition("cache statistics are kept in Redis: add [redis] to the config")
    })
}

#[tonic::async_trait]
impl Cache for CacheService {
    async fn get(
        &self,
        request: Request<pb::CacheGetRequest>,
    ) -> Result<Response<pb::CacheGetResponse>, Status> {
        let pb::CacheGetRequest { scene, key } = request.get_ref();
        self.tokens.check(request.metadata(), Need::CountHits)?;
        let link = link(&self.roles)?;
        self.stats.scenes.admit(&link, scene)?;
        let settings = &self.roles.view().config.stats;
        let prefixes = &settings.key_prefixes;
        if !prefixes.iter().any(|prefix| key.starts_with(prefix)) {
            return Err(Status::permission_denied(format!(
                "the key must start with one of stats.key_prefixes, which are {prefixes:?}"
            )));
        }
        let (kind, _, mut values) = read_whole(&link, key).await.map_err(unavailable)?;
        let mut response = pb::CacheGetResponse { found: kind != "none", ..Default::default() };
        match kind.as_str() {
            "none" => {}
            "string" => response.value = values.pop().unwrap_or_default(),
            "hash" => {
                response.fields = values
                    .as_chunks()
                    .0
                    .iter()
                    .map(|[field, value]| {
                        (String::from_utf8_lossy(field).into_owned(), value.clone())
                    })
                    .collect()
            }
            other => {
                return Err(Status::failed_precondition(format!(
                    "the key holds a {other}, and only strings and hashes can be read"
                )));
            }
        }
        self.stats.scenes.count(
            &link,
            settings,
            scene,
            response.found.into(),
            (!response.found).into(),
        )?;
        Ok(Response::new(response))
    }

    async fn count(
        &self,
        request: Request<pb::CacheCountRequest>,
    ) -> Result<Response<pb::CacheCountResponse>, Status> {
        let counts = &request.get_ref().counts;
        self.tokens.check(request.metadata(), Need::CountHits)?;
        let link = link(&self.roles)?;
        let settings = &self.roles.view().config.stats;
        let scenes = &self.stats.scenes;
        counts.iter().try_for_each(|count| scenes.admit(&link, &count.scene))?;
        counts.iter().try_for_each(|count| {
            scenes.count(&link, settings, &count.scene, count.hits, count.misses)
        })?;
        Ok(Response::new(pb::CacheCountResponse {}))
    }
}
