//! Answering a registry's challenge, with a password or with a token from the server that it names.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_auth::{ChallengeParser, ChallengeRef};
use hyper::header::{self, HeaderValue};
use serde::Deserialize;

use crate::Result;
use crate::egress::client::{Client, Response, failed};
use crate::egress::url::Url;

const MAX_TOKEN_ANSWER: usize = 256 << 10;

/// It has no `Debug`, so that it cannot be logged.
pub(super) enum Credentials {
    Password {
        user: String,
        password: String,
    },
    /// OAuth 2's refresh token, which Docker calls an identity token.
    RefreshToken(String),
}

pub(super) enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

pub(super) enum Answer {
    Authorization(HeaderValue),
    /// The token server said no, or there is nothing to answer with.
    Refused(Option<Box<Response>>),
}

#[derive(Deserialize)]
struct TokenAnswer {
    token: Option<String>,
    access_token: Option<String>,
}

impl Challenge {
    pub fn of(response: &Response) -> Option<Self> {
        let values = response.headers.get_all(header::WWW_AUTHENTICATE).iter();
        let values = values.filter_map(|value| value.to_str().ok());
        let offered =
            Vec::from_iter(values.flat_map(|value| ChallengeParser::new(value).map_while(Result::ok)));
        let find = |scheme| offered.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme));
        let bearer = find("bearer").and_then(|challenge| {
            Some(Self::Bearer {
                realm: parameter(challenge, "realm")?,
                service: parameter(challenge, "service"),
            })
        });
        bearer.or(find("basic").map(|_| Self::Basic))
    }
}

fn parameter(challenge: &ChallengeRef<'_>, name: &str) -> Option<String> {
    challenge
        .params
        .iter()
        .find(|(key, _)| key.eq_ignore_ascii_case(name))
        .map(|(_, value)| value.to_unescaped())
}

pub(super) fn basic(credentials: Option<&Credentials>) -> Option<HeaderValue> {
    let Some(Credentials::Password { user, password }) = credentials else { return None };
    secret(format!("Basic {}", STANDARD.encode(format!("{user}:{password}"))))
}

/// Asks only to pull `repository`, whatever scope the challenge named.
pub(super) async fn fetch_token(
    client: &Client,
    mut realm: Url,
    service: Option<&str>,
    repository: &str,
    credentials: Option<&Credentials>,
) -> Result<Answer> {
    let scope = format!("repository:{repository}:pull");
    let mut fields = Vec::from_iter(service.map(|service| ("service", service)));
    fields.push(("scope", &scope));
    let response = if let Some(Credentials::RefreshToken(token)) = credentials {
        fields.extend([("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "stockade")]);
        client.post_form(&realm, encode(&fields)).await?
    } else {
        let separator = if realm.path.contains('?') { '&' } else { '?' };
        realm.path = format!("{}{separator}{}", realm.path, encode(&fields));
        client.get(&realm, "application/json", basic(credentials)).await?
    };
    if !response.status.is_success() {
        return Ok(Answer::Refused(Some(response.into())));
    }
    read_token(response).await.map(Answer::Authorization)
}

async fn read_token(mut response: Response) -> Result<HeaderValue> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.next_chunk().await? {
        bytes.extend(chunk);
        if bytes.len() > MAX_TOKEN_ANSWER {
            return Err(failed(
                &response.from,
                format_args!("sent a token of over {} KiB", MAX_TOKEN_ANSWER >> 10),
            ));
        }
    }
    let answer = serde_json::from_slice::<TokenAnswer>(&bytes).ok();
    let token = answer.and_then(|answer| {
        answer.token.into_iter().chain(answer.access_token).find(|token| !token.is_empty())
    });
    token
        .and_then(|token| secret(format!("Bearer {token}")))
        .ok_or_else(|| failed(&response.from, "sent no token"))
}

fn encode(fields: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
}

fn secret(text: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}
