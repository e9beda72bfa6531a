//! Errors as HTTP responses.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use stockade::{Error, ErrorCode};
use utoipa::ToSchema;

use super::request_scope::RequestScope;
use crate::console::printable;

const STOPPED: &str = "the sandbox has stopped";

pub(super) type ApiResult<T> = Result<T, Failure>;

/// Why a request failed.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub(super) struct Failure {
    #[serde(skip)]
    status: StatusCode,
    /// One of the codes in the manual. The list may grow.
    #[schema(value_type = String, example = "invalid_request")]
    pub code: ErrorCode,
    /// The cause and, where there is one, the fix.
    pub message: String,
    /// The field, parameter or header that is at fault, such as `limits.memory`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    field: Option<String>,
    /// The same as the `X-Request-Id` header. The service's log and audit log have it too.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    request_id: Option<String>,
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
        let request_id = RequestScope::current().map(|scope| scope.id.to_string());
        Self { status, code, message: printable(&message.into()), field: None, request_id }
    }

    pub fn invalid(field: &str, why: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidRequest, why).at(field)
    }

    pub fn over_quota(why: impl Into<String>) -> Self {
        Self::new(ErrorCode::OverQuota, why)
    }

    pub fn draining() -> Self {
        Self::new(ErrorCode::Unavailable, "the service is shutting down. Try again, or try another host")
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

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }
}

/// The code for an error that is the host's fault under the service, though a library's caller could cause it.
fn host_fault(code: ErrorCode, message: &str) -> Option<ErrorCode> {
    // Mounts are the policy's. And a sandbox that neither the service nor its policy stopped has lost its launcher.
    if message.starts_with("cannot mount ") || code == ErrorCode::NotFound && message.ends_with(STOPPED) {
        return Some(ErrorCode::Unavailable);
    }
    message.starts_with("cannot keep the installed packages: cannot write ").then_some(ErrorCode::Internal)
}

impl From<Error> for Failure {
    /// What is wrong with the host is for the operator, and may name host paths.
    fn from(error: Error) -> Self {
        let message = error.to_string();
        let code = host_fault(error.code(), &message).unwrap_or(error.code());
        let mut failure = Self::new(code, message);
        if failure.status.is_server_error() && !super::local_engine::is_running() {
            tracing::error!("{error}");
            failure.message = "the service could not do this. Its log has the cause".into();
        }
        failure
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let hint = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((header::RETRY_AFTER, "1"))
            }
            _ => None,
        };
        let mut response = (self.status, Json(ErrorBody { error: self.clone() })).into_response();
        response.headers_mut().extend(hint.map(|(name, value)| (name, HeaderValue::from_static(value))));
        // For middleware that rewrites the body, as Piston's routes do.
        response.extensions_mut().insert(self);
        response
    }
}
