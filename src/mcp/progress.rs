//! Progress notifications, which keep a client from giving up on a long call.

use std::convert::Infallible;
use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::ProgressNotificationParam;
use rmcp::service::RequestContext;
use tokio::time::{Instant, sleep};

const INTERVAL: Duration = Duration::from_secs(1);

/// Reports the seconds so far, if the client asked for progress, until it is dropped.
pub(super) async fn report(request: &RequestContext<RoleServer>) -> Infallible {
    let Some(token) = request.meta.get_progress_token() else { return std::future::pending().await };
    let start = Instant::now();
    loop {
        sleep(INTERVAL).await;
        let elapsed = start.elapsed();
        let mut progress = ProgressNotificationParam::new(token.clone(), elapsed.as_secs_f64());
        progress.message = Some(format!("running for {}s", elapsed.as_secs()));
        // It fails only when the connection has ended, which ends the call too.
        let _ = request.peer.notify_progress(progress).await;
    }
}
