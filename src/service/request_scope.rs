//! A request's id, which ties together its response, its errors, its log lines and its audit line, and
//! whom its errors are worded for.
//!
//! They are a task-local, so that an error gets them wherever the error is made. Work that outlives the
//! handler, such as a streamed body or a WebSocket, has to enter the scope again.

use std::sync::{Arc, OnceLock};

use tracing::{Instrument, Span, field};

use super::audience::Audience;
use super::keys;

/// The response header that has the id.
pub(super) const HEADER: &str = "x-request-id";

tokio::task_local! {
    static CURRENT: RequestScope;
}

#[derive(Clone)]
pub(super) struct RequestScope {
    pub id: Arc<str>,
    pub audience: Audience,
    tenant: Arc<OnceLock<String>>,
    span: Span,
}

impl RequestScope {
    /// The id is never taken from the client, whose text stays out of the audit log.
    pub fn new(audience: Audience) -> Self {
        // The id is only a label, so a lack of random bytes is no reason to fail the request.
        Self::with_id(keys::new_id().unwrap_or_default().into(), audience)
    }

    /// For a stored job, which keeps the id of the request that submitted it.
    pub fn with_id(id: Arc<str>, audience: Audience) -> Self {
        // At the error level, so that the span is enabled whenever any event is.
        let span = tracing::error_span!("request", request_id = &*id, tenant = field::Empty);
        Self { id, audience, tenant: Arc::default(), span }
    }

    pub fn current() -> Option<Self> {
        CURRENT.try_with(Clone::clone).ok()
    }

    /// Adds the tenant to the request's later log lines.
    pub fn set_tenant(&self, name: &str) {
        self.span.record("tenant", name);
        self.tenant.get_or_init(|| name.into());
    }

    /// Empty until the request has been authenticated.
    pub fn tenant(&self) -> &str {
        self.tenant.get().map_or("", String::as_str)
    }

    pub fn run<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(self.clone(), work.instrument(self.span.clone()))
    }

    pub fn run_sync<T>(&self, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self.clone(), || self.span.in_scope(work))
    }
}
