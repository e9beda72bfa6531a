//! Listing, pulling and removing a tenant's images.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use stockade::ErrorCode;
use utoipa::{IntoParams, ToSchema};

use super::auth::Caller;
use super::body::{JsonBody, Query};
use super::image_choice::{ImageChoice, canonical_image};
use crate::service::failure::{ApiResult, Failure};
use crate::service::images;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Pull {
    /// Such as `python:3.12`.
    image: String,
    /// The policy whose `image.cache` it has to fit in. Without it, that is your first.
    policy: Option<String>,
    /// Whether an image that you have already is taken as it is, even if its tag has moved.
    if_missing: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ImageQuery {
    /// Its name, in any spelling.
    image: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Image {
    /// In full, such as `docker.io/library/python:3.12`.
    name: String,
    digest: String,
    /// The bytes of its unpacked layers. Your other images may share them.
    size: u64,
    /// Its `USER`.
    user: Option<String>,
    /// Its `WORKDIR`.
    working_dir: Option<String>,
    /// Its `ENTRYPOINT`, which a sandbox does not run by itself.
    entrypoint: Vec<String>,
    /// Its `CMD`, likewise.
    cmd: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Images {
    images: Vec<Image>,
}

fn describe(image: stockade::Image) -> Image {
    let stockade::Image { name, digest, size_bytes: size, user, working_dir, entrypoint, cmd, .. } = image;
    Image { name, digest, size, user, working_dir, entrypoint, cmd }
}

/// List the images in your cache
#[utoipa::path(get, path = "/v1/images", operation_id = "list_images", tag = "images", responses(
    (status = 200, description = "By name", body = Images)
))]
pub(super) async fn list(caller: Caller) -> ApiResult<Json<Images>> {
    let _permit = caller.admit_file_call().await?;
    let mut kept = match caller.service.tenants.image_cache {
        Some(_) => caller.tenant.with_images().images().list().await?,
        None => Vec::new(),
    };
    kept.retain(|image| images::is_shown(&image.name));
    Ok(Json(Images { images: kept.into_iter().map(describe).collect() }))
}

/// Pull an image ahead, or follow a tag that has moved
///
/// It answers once the image is in your cache. A client that disconnects stops the pull.
#[utoipa::path(post, path = "/v1/images", operation_id = "pull_image", tag = "images", request_body = Pull, responses(
    (status = 200, description = "The image", body = Image)
))]
pub(super) async fn pull(caller: Caller, JsonBody(pull): JsonBody<Pull>) -> ApiResult<Json<Image>> {
    let mut named = caller.tenant.effective().policy(pull.policy.as_deref())?;
    ImageChoice { image: Some(pull.image), user: None, allow_root: None }.apply(&caller, &mut named)?;
    let image = match pull.if_missing {
        Some(true) => images::provide(&caller.tenant, &named.policy).await?,
        _ => images::refresh(&caller.tenant, &named.policy).await?,
    };
    image.map(|image| Json(describe(image))).ok_or_else(|| Failure::invalid("image", "it is missing"))
}

/// Remove an image from your cache
#[utoipa::path(delete, path = "/v1/images", operation_id = "remove_image", tag = "images", params(ImageQuery), responses(
    (status = 204, description = "It is gone. Sandboxes that use it keep running")
))]
pub(super) async fn remove(caller: Caller, Query(query): Query<ImageQuery>) -> ApiResult<StatusCode> {
    let name = canonical_image(&query.image)?;
    if caller.service.tenants.image_cache.is_none() {
        return Err(Failure::new(ErrorCode::NotFound, "this service has no images").at("image"));
    }
    let _permit = caller.admit_file_call().await?;
    caller
        .tenant
        .with_images()
        .images()
        .remove(&name)
        .await
        .map_err(|error| Failure::from(error).at("image"))?;
    Ok(StatusCode::NO_CONTENT)
}
