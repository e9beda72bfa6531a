//! Lets pages of the operator's listed origins call the API from a browser. They still need a key.

use std::time::Duration;

use axum::http::{HeaderName, HeaderValue, Uri, header};
use serde::Deserialize;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use super::request_scope;

/// As a browser sends it, or `*`.
#[derive(PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct CorsOrigin(HeaderValue);

impl TryFrom<String> for CorsOrigin {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim_end_matches('/').to_ascii_lowercase();
        let bare = text
            .parse::<Uri>()
            .ok()
            .and_then(|uri| Some(format!("{}://{}", uri.scheme()?, uri.authority()?)));
        let is_valid = text == "*" || bare.as_ref() == Some(&text) && !text.contains(['*', '@']);
        let text = [("http:", ":80"), ("https:", ":443")]
            .into_iter()
            .find_map(|(scheme, port)| text.strip_suffix(port).filter(|_| text.starts_with(scheme)))
            .unwrap_or(&text);
        let origin = HeaderValue::from_str(text).ok().filter(|_| is_valid);
        origin.map(Self).ok_or("write an origin with no path, such as \"https://app.example.com\", or \"*\"")
    }
}

/// `None` if there are no origins.
pub(super) fn layer(origins: &[CorsOrigin]) -> Option<CorsLayer> {
    let allowed = match origins {
        [] => return None,
        _ if origins.iter().any(|origin| origin.0 == "*") => AllowOrigin::any(),
        _ => AllowOrigin::list(origins.iter().map(|origin| origin.0.clone())),
    };
    let [request_id, run_id] = [request_scope::HEADER, "stockade-run-id"].map(HeaderName::from_static);
    let layer = CorsLayer::new().allow_origin(allowed).max_age(Duration::from_secs(600));
    let layer =
        layer.allow_methods(AllowMethods::mirror_request()).allow_headers(AllowHeaders::mirror_request());
    Some(layer.expose_headers([request_id, run_id, header::RETRY_AFTER, header::LOCATION]))
}
