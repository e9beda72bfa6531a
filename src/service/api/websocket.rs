//! What the routes that are WebSockets share.

use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocketUpgrade};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use crate::service::failure::{ApiResult, Failure};

/// The largest message. Larger sources and input go in as files, or as several messages.
pub(super) const MAX_MESSAGE_BYTES: usize = 1 << 20;
const PING_INTERVAL: Duration = Duration::from_secs(2);

pub(super) fn bounded(
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> ApiResult<WebSocketUpgrade> {
    let upgrade = upgrade
        .map_err(|cause| Failure::invalid("Upgrade", format!("this route is a WebSocket: {cause}")))?;
    Ok(upgrade.max_message_size(MAX_MESSAGE_BYTES).max_frame_size(MAX_MESSAGE_BYTES))
}

pub(super) fn close_frame(code: u16) -> Message {
    Message::Close(Some(CloseFrame { code, reason: "".into() }))
}

/// While a WebSocket is not being read, only a failed write reveals that the client has disconnected.
pub(super) fn ping_timer() -> Interval {
    let mut timer = interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL);
    timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
    timer
}
