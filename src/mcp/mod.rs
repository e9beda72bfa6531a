//! A Model Context Protocol server on stdio, with one sandbox for the connection.

mod changes;
mod edit;
mod files;
mod guest;
mod image;
mod instructions;
mod processes;
mod progress;
mod runs;
mod session;
mod snapshots;
mod tool_result;
mod tools;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult, PaginatedRequestParams,
    ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use stockade::{Error, ErrorCode, Policy, Result, Stockade};

use crate::flags::PublishedPort;
use session::{Session, ToolContext};
use snapshots::StateFolder;
use tool_result::ToolResult;
use tools::ToolCall;

const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub struct Server {
    session: Session,
    instructions: String,
    /// Clients also connect only to list the tools, which leaves nothing to save.
    was_called: AtomicBool,
}

impl Server {
    /// Builds the sandbox before the first message, so that a host that cannot sandbox fails at start-up, where
    /// the user sees it.
    pub async fn start(
        stockade: Stockade,
        policy: Policy,
        ports: Vec<PublishedPort>,
        state_dir: Option<&Path>,
    ) -> Result<Self> {
        let state_folder = match state_dir {
            Some(path) => {
                Some(StateFolder::open(path).await.map_err(|error| error.with_field("--state-dir"))?)
            }
            None => None,
        };
        let (session, is_resumed) = Session::start(stockade, policy, ports, state_folder).await?;
        Ok(Self {
            instructions: instructions::write(&session, is_resumed),
            session,
            was_called: false.into(),
        })
    }

    /// Returns when the client has closed the connection or `stop` has resolved, and the work is saved.
    pub async fn serve(self, stop: impl Future<Output = ()>) -> Result<()> {
        let server = Arc::new(self);
        let served = tokio::select! {
            served = server.clone().answer() => served,
            () = stop => Ok(()),
        };
        let sandbox = server.session.sandbox().await;
        if let Some(folder) = &server.session.state_folder
            && server.was_called.load(Ordering::Relaxed)
            && !sandbox.is_stopped()
        {
            folder.save(&sandbox).await?;
        }
        // That stores what background processes have written since the last call.
        if server.session.policy.has_review() {
            sandbox.stop().await;
        }
        served
    }

    async fn answer(self: Arc<Self>) -> Result<()> {
        let transport = AsyncRwTransport::new_server(tokio::io::stdin(), tokio::io::stdout());
        let failed = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorCode::InvalidRequest, format!("cannot talk MCP on stdin and stdout: {cause}"))
        };
        match ServiceExt::serve(self, transport.with_max_line_length(MAX_MESSAGE_BYTES)).await {
            Ok(running) => running.waiting().await.map(drop).map_err(|cause| failed(&cause)),
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(cause) => Err(failed(&cause)),
        }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("stockade", env!("CARGO_PKG_VERSION")))
            .with_instructions(&self.instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::list(&self.session)))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let unknown = || ErrorData::invalid_params("there is no such tool. tools/list has their names", None);
        let call =
            ToolCall::parse(&request.name, request.arguments.unwrap_or_default()).ok_or_else(unknown)?;
        self.was_called.store(true, Ordering::Relaxed);
        self.session.state_folder.iter().for_each(StateFolder::mark_unsaved);
        let may_write = call.as_ref().is_ok_and(|call| !call.is_read_only());
        let mut result = ToolResult::default();
        // A fault goes in the result, where the model can read it and try again.
        let done = tokio::select! {
            done = async { call?.execute(&self.session, &mut result).await } => done,
            never = progress::report(&context) => match never {},
            () = context.ct.cancelled() => Err(Error::new(ErrorCode::InvalidRequest, "the call was cancelled")),
        };
        if may_write {
            self.session.store_changes(&mut result).await;
        }
        Ok(CallToolResponse::Complete(result.finish(done)))
    }
}
