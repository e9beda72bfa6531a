//! The pull half of the OCI distribution protocol.
//!
//! It is written on hyper, because `oci-client` makes its own connections, follows redirects by itself, and reads
//! manifests and tokens of any size.

mod auth;
mod docker_config;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, PoisonError};

pub(super) use crate::egress::client::Response;
use crate::egress::client::{Client, failed};
use crate::egress::url::Url;
use auth::{Answer, Challenge, Credentials};
use hyper::StatusCode;
use hyper::header::{self, HeaderValue};
use tokio::sync::OnceCell;

use super::blob::{Blob, check_digest, digest_of, parse_json};
use super::manifest::{self, MANIFEST_TYPES};
use super::{BlobStore, RegistryAccess, Source};
use crate::egress::client::Reach;
use crate::egress::dial::Dialer;
use crate::image::reference::{DOCKER_HUB, RegistryReference};
use crate::{Error, ErrorCode, Result};

const DOCKER_HUB_HOST: &str = "registry-1.docker.io";

/// One repository of a registry.
pub(super) struct Registry {
    reference: RegistryReference,
    access: RegistryAccess,
    client: Client,
    origin: Url,
    /// Looked up when the registry first asks. A failure matters only if the image turns out to be private.
    credentials: OnceCell<Result<Option<Credentials>>>,
    authorization: Mutex<Option<HeaderValue>>,
}

pub(super) async fn open(reference: &RegistryReference, access: &RegistryAccess) -> Result<Source> {
    Registry::connect(reference, access, Dialer::from_environment()?).await?.into_source().await
}

impl Registry {
    async fn connect(reference: &RegistryReference, access: &RegistryAccess, dialer: Dialer) -> Result<Self> {
        let host = if reference.registry == DOCKER_HUB { DOCKER_HUB_HOST } else { &reference.registry };
        let client = Client::new(
            access.policy.clone(),
            Reach::Pulls { trusted: access.is_name_trusted.then(|| host.into()) },
            dialer,
        );
        let origin = |scheme| Url::parse(&format!("{scheme}://{host}")).map_err(Error::request);
        let (secure, plain) = (origin("https")?, origin("http")?);
        // As Docker does for an insecure registry, it tries TLS first.
        let is_plain = client.allows_plain_http(&plain.target) && !client.speaks_tls(&secure.target).await?;
        Ok(Self {
            reference: reference.clone(),
            access: access.clone(),
            client,
            origin: if is_plain { plain } else { secure },
            credentials: OnceCell::new(),
            authorization: Mutex::default(),
        })
    }

    async fn into_source(self) -> Result<Source> {
        let bytes = Blob::Http(self.manifest(&self.reference.tag_or_digest).await?).read("manifest").await?;
        let digest = digest_of(&bytes);
        self.reference.digest().map_or(Ok(()), |named| check_digest(named, &digest))?;
        manifest::resolve(BlobStore::Registry(self.into()), parse_json("manifest", &bytes)?, digest).await
    }

    pub async fn manifest(&self, tag_or_digest: &str) -> Result<Response> {
        self.get("manifests", tag_or_digest, &MANIFEST_TYPES.join(", ")).await
    }

    pub async fn blob(&self, digest: &str) -> Result<Response> {
        self.get("blobs", digest, "*/*").await
    }

    /// Answers one challenge for each request, because a token can expire during a pull.
    async fn get(&self, kind: &str, name: &str, accept: &str) -> Result<Response> {
        let path = format!("/v2/{}/{kind}/{name}", self.reference.repository);
        let mut response = self.send(&path, accept).await?;
        // Whoever a redirect leads to is not the registry, and gets no credentials.
        if response.status == StatusCode::UNAUTHORIZED && !response.was_redirected {
            response = match self.answer(&response).await? {
                Answer::Authorization(value) => {
                    *self.authorization.lock().unwrap_or_else(PoisonError::into_inner) = Some(value);
                    self.send(&path, accept).await?
                }
                Answer::Refused(refusal) => refusal.map_or(response, |refusal| *refusal),
            };
        }
        if response.status == StatusCode::OK { Ok(response) } else { Err(self.explain(&response, name)) }
    }

    async fn send(&self, path: &str, accept: &str) -> Result<Response> {
        let url = Url { path: path.into(), ..self.origin.clone() };
        let authorization = self.authorization.lock().unwrap_or_else(PoisonError::into_inner).clone();
        self.client.get(&url, accept, authorization).await
    }

    async fn answer(&self, refusal: &Response) -> Result<Answer> {
        let found = self.credentials.get_or_init(|| self.find_credentials()).await;
        let credentials = found.as_ref().ok().and_then(Option::as_ref);
        match Challenge::of(refusal) {
            Some(Challenge::Bearer { realm, service }) => {
                let realm = Url::parse(&realm).map_err(|why| {
                    failed(&refusal.from, format_args!("named a token server with a bad URL: {why}"))
                })?;
                auth::fetch_token(
                    &self.client,
                    realm,
                    service.as_deref(),
                    &self.reference.repository,
                    credentials,
                )
                .await
            }
            Some(Challenge::Basic) => {
                Ok(auth::basic(credentials).map_or(Answer::Refused(None), Answer::Authorization))
            }
            None => Ok(Answer::Refused(None)),
        }
    }

    async fn find_credentials(&self) -> Result<Option<Credentials>> {
        let registry = &self.reference.registry;
        // Whoever is on the path could have made TLS fail.
        if !self.origin.is_tls && !self.origin.target.host.is_loopback() {
            return Err(Error::request("none are sent without TLS, except on loopback"));
        }
        match self.access.credentials.iter().find(|(key, ..)| docker_config::is_key_of(key, registry)) {
            Some((_, user, password)) => {
                Ok(Some(Credentials::Password { user: user.clone(), password: password.clone() }))
            }
            None if self.access.uses_docker_credentials => docker_config::find(registry).await,
            None => Ok(None),
        }
    }

    fn explain(&self, response: &Response, name: &str) -> Error {
        let RegistryReference { registry, repository, .. } = &self.reference;
        let answered = format!("{} answered {}", response.from, response.status.as_u16());
        match response.status.as_u16() {
            401 | 403 if !response.was_redirected => {
                let (why, fix) = match self.credentials.get() {
                    Some(Ok(Some(_))) => {
                        ("the credentials are wrong or do not cover it".into(), "renew them")
                    }
                    Some(Err(error)) => {
                        (format!("it needs credentials, and {}", error.cause()), "repair that")
                    }
                    _ => ("it needs credentials".into(), "supply some"),
                };
                let how =
                    self.access.uses_docker_credentials.then(|| format!(" with `docker login {registry}`"));
                Error::new(
                    ErrorCode::PermissionDenied,
                    format!("{answered}: {repository} does not exist, or {why}"),
                )
                .with_hint(format!("Check the name, or {fix}{}", how.unwrap_or_default()))
            }
            404 => Error::new(ErrorCode::NotFound, format!("{answered}: it has no {name} of {repository}"))
                .with_hint("Check the name and the tag"),
            429 => {
                let seconds =
                    response.header(header::RETRY_AFTER).and_then(|value| value.parse::<u32>().ok());
                let when = seconds.map_or("later".into(), |seconds| format!("in {seconds} s"));
                Error::new(
                    ErrorCode::Unavailable,
                    format!("{answered}: this host is over its rate limit for pulls"),
                )
                .with_hint(format!("Try again {when}, or log in for a higher limit"))
            }
            407 => Error::new(ErrorCode::Unavailable, "the host's own proxy answered 407")
                .with_hint("Put its user and password in http_proxy"),
            500.. => Error::new(ErrorCode::Unavailable, answered).with_hint("Try again later"),
            _ => Error::new(ErrorCode::Unavailable, answered)
                .with_hint("Check that the name starts with a registry"),
        }
    }
}
