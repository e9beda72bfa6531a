//! Sends a stream of events at its tenant's rate, and notices a client that has gone.

use futures_util::{Stream, StreamExt, stream};

use super::auth::Caller;

/// `cost` is in bytes, or `None` for an event that is never held back.
///
/// A `None` in the result asks for something harmless to be written. It comes once after a half-close, since only a
/// write shows whether the client has disconnected.
pub(super) fn paced<T: Send + 'static>(
    caller: Caller,
    events: impl Stream<Item = T> + Send + 'static,
    cost: fn(&T) -> Option<usize>,
) -> impl Stream<Item = Option<T>> + Send + 'static {
    stream::unfold((caller, Box::pin(events), false), move |(caller, mut events, has_probed)| async move {
        let event = tokio::select! {
            event = events.next() => Some(event?),
            () = caller.half_closed(), if !has_probed => None,
        };
        if let Some(bytes) = event.as_ref().and_then(cost) {
            caller.throttle_bytes(bytes).await;
            // A flood of output is always ready, and would keep this thread from other tenants' requests.
            tokio::task::yield_now().await;
        }
        let has_probed = has_probed || event.is_none();
        Some((event, (caller, events, has_probed)))
    })
}
