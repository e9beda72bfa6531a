//! A Model Context Protocol server on stdio, with one sandbox for the connection.

mod files;
mod image;
mod runs;
mod tool_result;
mod tools;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult, PaginatedRequestParams,
    ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use stockade::{Error, ErrorCode, Interpreter, Policy, Result, Sandbox, Stockade};
use tokio::sync::Mutex;

use tool_result::ToolResult;
use tools::ToolCall;

const MAX_MESSAGE_BYTES: usize = 16 << 20;

struct Server {
    stockade: Stockade,
    policy: Policy,
    context: Mutex<ToolContext>,
}

/// The sandbox and interpreter that the tools share.
#[derive(Clone)]
struct ToolContext {
    sandbox: Sandbox,
    python: Interpreter,
    policy: Policy,
}

/// Returns when the client has closed the connection.
pub async fn serve(stockade: Stockade, policy: Policy) -> Result<()> {
    // Built before the first message, so that a host that cannot sandbox fails at start-up, where the user
    // sees it.
    let context = ToolContext::new(&stockade, &policy).await?.into();
    let transport = AsyncRwTransport::new_server(tokio::io::stdin(), tokio::io::stdout());
    let failed = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorCode::InvalidRequest, format!("cannot talk MCP on stdin and stdout: {cause}"))
    };
    match (Server { stockade, policy, context })
        .serve(transport.with_max_line_length(MAX_MESSAGE_BYTES))
        .await
    {
        Ok(running) => running.waiting().await.map(drop).map_err(|cause| failed(&cause)),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(cause) => Err(failed(&cause)),
    }
}

impl ToolContext {
    async fn new(stockade: &Stockade, policy: &Policy) -> Result<Self> {
        let sandbox = stockade.sandbox(policy).await?;
        Ok(Self { python: sandbox.interpreter(), sandbox, policy: policy.clone() })
    }
}

impl Server {
    async fn execute(&self, call: ToolCall, result: &mut ToolResult) -> Result<()> {
        let mut context = self.context.lock().await;
        if context.sandbox.is_stopped() {
            *context = ToolContext::new(&self.stockade, &self.policy).await?;
            result.push_note("the sandbox had reached the end of its time, so this is a new one. Files and variables are gone.");
        }
        let current = context.clone();
        drop(context);
        call.execute(&current, result).await
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("stockade", env!("CARGO_PKG_VERSION")))
            .with_instructions(tools::instructions(&self.policy))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::list(&self.stockade)))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let unknown = || ErrorData::invalid_params("there is no such tool. tools/list has their names", None);
        let call =
            ToolCall::parse(&request.name, request.arguments.unwrap_or_default()).ok_or_else(unknown)?;
        let mut result = ToolResult::default();
        // A fault goes in the result, where the model can read it and try again.
        let done = tokio::select! {
            done = async { self.execute(call?, &mut result).await } => done,
            () = context.ct.cancelled() => Err(Error::new(ErrorCode::InvalidRequest, "the call was cancelled")),
        };
        Ok(CallToolResponse::Complete(result.finish(done)))
    }
}
