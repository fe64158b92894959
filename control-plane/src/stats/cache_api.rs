//! The calls by which apps read their caches and have the hits counted.

use std::sync::Arc;

use sidegate_proto::{self as pb, cache_server::Cache};
use tonic::{Request, Response, Status};

use super::cache::link;
use crate::{Plane, admin::unavailable, auth::Need, sessions::entry::read_whole};

pub struct CacheService(pub Arc<Plane>);

#[tonic::async_trait]
impl Cache for CacheService {
    async fn get(
        &self,
        request: Request<pb::CacheGetRequest>,
    ) -> Result<Response<pb::CacheGetResponse>, Status> {
        let (plane, pb::CacheGetRequest { scene, key }) = (&self.0, request.get_ref());
        plane.tokens.check(request.metadata(), Need::CountHits)?;
        plane.scenes.admit(plane, scene)?;
        let prefixes = &plane.engine.view().config.stats.key_prefixes;
        if !prefixes.iter().any(|prefix| key.starts_with(prefix)) {
            return Err(Status::permission_denied(format!(
                "the key must start with one of stats.key_prefixes, which are {prefixes:?}"
            )));
        }
        let (kind, _, mut values) = read_whole(&*link(plane)?, key).await.map_err(unavailable)?;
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
        plane.scenes.count(plane, scene, response.found.into(), (!response.found).into())?;
        Ok(Response::new(response))
    }

    async fn count(
        &self,
        request: Request<pb::CacheCountRequest>,
    ) -> Result<Response<pb::CacheCountResponse>, Status> {
        let (plane, counts) = (&self.0, &request.get_ref().counts);
        plane.tokens.check(request.metadata(), Need::CountHits)?;
        link(plane)?;
        counts.iter().try_for_each(|count| plane.scenes.admit(plane, &count.scene))?;
        counts.iter().try_for_each(|count| {
            plane.scenes.count(plane, &count.scene, count.hits, count.misses)
        })?;
        Ok(Response::new(pb::CacheCountResponse {}))
    }
}
