//! Errors as HTTP responses.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use stockade::{Error, ErrorCode, Origin};
use utoipa::ToSchema;

use super::audience::Audience;
use super::request_scope::RequestScope;
use crate::console::printable;

pub(super) type ApiResult<T> = Result<T, Failure>;

/// Why a request failed.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub(super) struct Failure {
    #[serde(skip)]
    status: StatusCode,
    /// Admission refused it, so none of it ran.
    #[serde(skip)]
    is_lack_of_room: bool,
    /// One of the codes in the manual. The list may grow.
    #[schema(value_type = String, example = "invalid_request")]
    pub code: ErrorCode,
    /// The cause and, where there is one, the fix.
    pub message: String,
    /// The field, parameter or header that is at fault, such as `limits.memory`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub field: Option<String>,
    /// What to do about it. The message ends with it too.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    hint: Option<String>,
    /// The same as the `X-Request-Id` header. The service's log and audit log have it too.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    request_id: Option<String>,
    /// In a 410 for a sandbox that was lost with its node: the snapshot from which to make a new one, if it has any.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, value_type = Option<String>)]
    last_snapshot: Option<Box<str>>,
}

/// The body of every error.
#[derive(Serialize, ToSchema)]
#[schema(as = Error)]
pub(super) struct ErrorBody {
    pub error: Failure,
}

impl Failure {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        use ErrorCode::*;
        let status = match code {
            InvalidRequest | LanguageUnavailable | ProgramNotFound | NotExecutable => StatusCode::BAD_REQUEST,
            Unauthorized => StatusCode::UNAUTHORIZED,
            PermissionDenied => StatusCode::FORBIDDEN,
            NotFound => StatusCode::NOT_FOUND,
            IsAFolder | NotAFolder | AlreadyExists | NotEmpty => StatusCode::CONFLICT,
            TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            OverQuota => StatusCode::TOO_MANY_REQUESTS,
            Unavailable | LayerUnavailable | InvalidPolicy => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let failure = Self {
            status,
            is_lack_of_room: false,
            code,
            message: printable(&message.into()),
            field: None,
            hint: None,
            request_id: None,
            last_snapshot: None,
        };
        failure.for_this_request()
    }

    /// For one that was made on another task.
    pub fn for_this_request(self) -> Self {
        Self { request_id: RequestScope::current().map(|scope| scope.id.to_string()), ..self }
    }

    pub fn with_last_snapshot(self, id: Option<String>) -> Self {
        Self { last_snapshot: id.map(Into::into), ..self }
    }

    pub fn invalid(field: &str, why: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidRequest, why).at(field)
    }

    pub fn over_quota(why: impl Into<String>) -> Self {
        Self::new(ErrorCode::OverQuota, why)
    }

    pub fn draining() -> Self {
        Self::new(ErrorCode::Unavailable, "the service is shutting down")
            .with_hint("Try again, or try another host")
    }

    pub fn with_hint(mut self, hint: impl AsRef<str>) -> Self {
        let hint = printable(hint.as_ref());
        self.message = format!("{}. {hint}", self.message);
        Self { hint: Some(hint), ..self }
    }

    /// A library error about a value that the request gave in `field`, whatever the library calls it.
    pub fn invalid_value(field: &str, error: &Error) -> Self {
        let failure = Self::invalid(field, error.cause());
        error
            .clone()
            .reword(|setting| audience().name_of(setting))
            .hint()
            .into_iter()
            .fold(failure, Self::with_hint)
    }

    /// An error of a pull. A registry's fault is not this host's, so the tenant is told the cause.
    pub fn of_pull(error: Error) -> Self {
        match (error.code(), error.origin()) {
            (code @ ErrorCode::Unavailable, None) => {
                let worded = error.reword(|setting| audience().name_of(setting));
                Self::shown(code, &worded.with_field("image")).with_status(StatusCode::BAD_GATEWAY)
            }
            // On the routes that run something, a 404 means an unknown sandbox or snapshot.
            _ => match Self::from(error).at("image") {
                failure if failure.status == StatusCode::NOT_FOUND => {
                    failure.with_status(StatusCode::BAD_REQUEST)
                }
                failure => failure,
            },
        }
    }

    fn shown(code: ErrorCode, error: &Error) -> Self {
        let (field, hint) = (error.field().map(printable), error.hint().as_deref().map(printable));
        Self { field, hint, ..Self::new(code, error.to_string()) }
    }

    /// Names the field at fault, unless one is named already or this is not a client error.
    pub fn at(mut self, field: &str) -> Self {
        if self.field.is_none() && self.status.is_client_error() && self.code != ErrorCode::OverQuota {
            let field = printable(field);
            self.message = format!("{field}: {}", self.message);
            self.field = Some(field);
        }
        self
    }

    /// For a field of the object at `parent`.
    pub fn beneath(mut self, parent: &str) -> Self {
        let Some(field) = &mut self.field else { return self.at(parent) };
        if self.message.starts_with(field.as_str()) {
            self.message = format!("{parent}.{}", self.message);
        }
        *field = format!("{parent}.{field}");
        self
    }

    pub fn for_lack_of_room(self) -> Self {
        Self { is_lack_of_room: true, ..self }
    }

    pub fn is_lack_of_room(&self) -> bool {
        self.is_lack_of_room
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }
}

/// Outside a request it is a tenant, so that nothing about the host is shown by mistake.
pub(super) fn audience() -> Audience {
    RequestScope::current().map(|scope| scope.audience).unwrap_or_default()
}

/// The code of an error under the service, where some that a library's caller could cause are the host's fault.
fn code_of(error: &Error, audience: Audience) -> ErrorCode {
    match error.origin() {
        // Mounts are the policy's. A sandbox that neither the service nor its policy stopped has lost its launcher.
        Some(Origin::Mount | Origin::StoppedSandbox) => ErrorCode::Unavailable,
        // Only an operator's policy names one for a tenant.
        Some(Origin::LocalImage) if audience == Audience::Tenant => ErrorCode::Unavailable,
        // The service exports only to its own package cache, and has test data only in its state folder.
        Some(Origin::Export | Origin::TestData) => ErrorCode::Internal,
        _ => error.code(),
    }
}

impl From<Error> for Failure {
    /// What is wrong with the host is for the operator, and may name host paths.
    fn from(error: Error) -> Self {
        let audience = audience();
        let code = code_of(&error, audience);
        let worded = error.clone().reword(|setting| audience.name_of(setting));
        let failure = Self::shown(code, &worded);
        if failure.status.is_server_error() && audience == Audience::Tenant {
            tracing::error!("{}", error.reword(crate::flags::flag));
            return Self::new(code, "the service could not do this. Its log has the cause");
        }
        failure
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let header = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((header::RETRY_AFTER, "1"))
            }
            _ => None,
        };
        let mut response = (self.status, Json(ErrorBody { error: self.clone() })).into_response();
        response.headers_mut().extend(header.map(|(name, value)| (name, HeaderValue::from_static(value))));
        // For middleware that rewrites the body, as Piston's routes do.
        response.extensions_mut().insert(self);
        response
    }
}
