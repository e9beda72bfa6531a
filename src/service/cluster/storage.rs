//! Opens the object store that `[storage]` names.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector as TcpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use stockade::{Error, Result};

use super::causes;
use super::config::StorageConfig;
use super::tls::client_config;
use crate::service::config_error;
use crate::service::reloadable_file::ReloadableFile;

/// For the head of an answer, with the upload of one part before it, and for each later piece of a download.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// The crate's own client would bring in a second TLS library.
#[derive(Debug, Clone)]
struct Hyper(Client<HttpsConnector<TcpConnector>, HttpRequestBody>);

/// Reads the files that `config` names, and connects to nothing.
pub(super) fn open(config: &StorageConfig) -> Result<Arc<dyn ObjectStore>> {
    let invalid = |why: String| {
        config_error(format!("storage.url: {why}"))
            .with_hint("Write s3://BUCKET/PREFIX, or file:///FOLDER of one that exists")
    };
    match config.url.split_once("://") {
        Some(("file", folder)) if folder.starts_with('/') => {
            let store = LocalFileSystem::new_with_prefix(folder).map_err(|cause| invalid(causes(&cause)))?;
            Ok(Arc::new(store.with_fsync(true)))
        }
        Some(("s3", rest)) if !rest.is_empty() && !rest.starts_with('/') && !rest.contains('@') => {
            let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            let prefix = Path::parse(prefix).map_err(|cause| invalid(causes(&cause)))?;
            let store = s3(config)?.with_bucket_name(bucket).build();
            let store = store.map_err(|cause| config_error(format!("storage: {}", causes(&cause))))?;
            Ok(Arc::new(PrefixStore::new(store, prefix)))
        }
        _ => Err(invalid("it is neither a bucket nor a folder".into())),
    }
}

/// The config goes before the `AWS_` variables.
fn s3(config: &StorageConfig) -> Result<AmazonS3Builder> {
    let in_key = |key: &'static str| move |error: Error| error.within(key);
    let secret = config.secret_access_key_file.as_ref().map(|file| ReloadableFile::open(file)?.read_secret());
    let secret = secret.transpose().map_err(in_key("storage.secret_access_key_file"))?;
    let is_url = |text: &String| {
        text.parse::<axum::http::Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")))
    };
    if !config.endpoint.iter().all(is_url) {
        return Err(config_error("storage.endpoint: write https://HOST[:PORT], or http:// for no TLS"));
    }
    let given = [
        (Key::S3Endpoint, &config.endpoint),
        (Key::Region, &config.region),
        (Key::AccessKeyId, &config.access_key_id),
        (Key::SecretAccessKey, &secret),
    ];
    let mut builder = AmazonS3Builder::from_env();
    for (key, value) in given.into_iter().filter_map(|(key, value)| Some((key, value.as_ref()?))) {
        // They go in a header, and the crate panics on one that cannot.
        if key != Key::SecretAccessKey && !value.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(config_error(
                "storage: an endpoint, a region and a key's id are ASCII without spaces",
            ));
        }
        builder = builder.with_config(key, value);
    }
    let sources: [&[Key]; 4] = [
        &[Key::AccessKeyId, Key::SecretAccessKey],
        &[Key::WebIdentityTokenFile, Key::RoleArn],
        &[Key::ContainerCredentialsFullUri, Key::ContainerAuthorizationTokenFile],
        &[Key::ContainerCredentialsRelativeUri],
    ];
    // Without any, the crate would ask the cloud's metadata address.
    if !config.instance_role
        && !sources.iter().any(|keys| keys.iter().all(|key| builder.get_config_value(key).is_some()))
    {
        return Err(config_error("storage: there are no keys for the bucket").with_hint(
            "Set access_key_id and secret_access_key_file, or the AWS_ variables, or instance_role = true",
        ));
    }
    let tls = client_config(config.ca_file.as_deref()).map_err(in_key("storage.ca_file"))?;
    let mut tcp = TcpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let connector =
        HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().wrap_connector(tcp);
    let client = Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(Duration::from_secs(15))
        .build(connector);
    // A client is waiting, and can try again itself.
    let retries =
        RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..RetryConfig::default() };
    // Not every store has the call that deletes many.
    Ok(builder.with_http_connector(Hyper(client)).with_retry(retries).with_disable_bulk_delete(true))
}

impl HttpConnector for Hyper {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Hyper {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let answered = tokio::time::timeout(STALL_TIMEOUT, self.0.request(request)).await;
        let response =
            answered.map_err(|cause| HttpError::new(HttpErrorKind::Timeout, cause))?.map_err(|cause| {
                HttpError::new(
                    if cause.is_connect() { HttpErrorKind::Connect } else { HttpErrorKind::Interrupted },
                    cause,
                )
            })?;
        let interrupted = |cause| HttpError::new(HttpErrorKind::Interrupted, cause);
        Ok(response.map(|body| HttpResponseBody::new(body.map_err(interrupted))))
    }
}
