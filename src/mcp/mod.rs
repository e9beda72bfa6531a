//! A Model Context Protocol server on stdio, with one sandbox for the connection.

mod answer;
mod files;
mod image;
mod runs;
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

use answer::Answer;
use tools::Call;

const MAX_MESSAGE: usize = 16 << 20;

struct Server {
    stockade: Stockade,
    policy: Policy,
    desk: Mutex<Desk>,
}

/// What the tools work with.
#[derive(Clone)]
struct Desk {
    sandbox: Sandbox,
    python: Interpreter,
    policy: Policy,
}

/// Returns when the client has closed the connection.
pub async fn serve(stockade: Stockade, policy: Policy) -> Result<()> {
    // Before the first message, so that a host that cannot sandbox says so to whoever set this up.
    let desk = Desk::new(&stockade, &policy).await?.into();
    let transport = AsyncRwTransport::new_server(tokio::io::stdin(), tokio::io::stdout());
    let failed = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorCode::InvalidRequest, format!("cannot talk MCP on stdin and stdout: {cause}"))
    };
    match (Server { stockade, policy, desk }).serve(transport.with_max_line_length(MAX_MESSAGE)).await {
        Ok(running) => running.waiting().await.map(drop).map_err(|cause| failed(&cause)),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(cause) => Err(failed(&cause)),
    }
}

impl Desk {
    async fn new(stockade: &Stockade, policy: &Policy) -> Result<Self> {
        let sandbox = stockade.sandbox(policy).await?;
        Ok(Self { python: sandbox.interpreter(), sandbox, policy: policy.clone() })
    }
}

impl Server {
    async fn perform(&self, call: Call, answer: &mut Answer) -> Result<()> {
        let mut desk = self.desk.lock().await;
        if desk.sandbox.is_stopped() {
            *desk = Desk::new(&self.stockade, &self.policy).await?;
            answer.note("the sandbox had reached the end of its time, so this is a new one. Files and variables are gone.");
        }
        let own = desk.clone();
        drop(desk);
        call.perform(&own, answer).await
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
        let call = Call::parse(&request.name, request.arguments.unwrap_or_default()).ok_or_else(unknown)?;
        let mut answer = Answer::default();
        // A fault goes in the result, where the model can read it and try again.
        let done = tokio::select! {
            done = async { self.perform(call?, &mut answer).await } => done,
            () = context.ct.cancelled() => Err(Error::new(ErrorCode::InvalidRequest, "the call was cancelled")),
        };
        Ok(CallToolResponse::Complete(answer.finish(done)))
    }
}
