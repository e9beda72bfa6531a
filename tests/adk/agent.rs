//! An agent that follows a script, with the tools that the runner binds.

use std::sync::Arc;

use adk_core::{
    AdkError, Agent, Artifacts, CallbackContext, Content, Event, EventActions, EventStream,
    InvocationContext, MemoryEntry, ReadonlyContext, Result, ToolContext,
};
use adk_runner::Runner;
use adk_runner::sandbox_runner::{SandboxRunResult, SandboxRunner};
use adk_sandbox::workspace::SandboxConfig;
use adk_session::InMemorySessionService;
use async_trait::async_trait;
use serde_json::Value;

/// Calls of tools by name. A name that no tool has is the agent's error.
pub type Script = Vec<(&'static str, Value)>;

pub async fn run(config: &SandboxConfig, script: Script) -> Result<SandboxRunResult> {
    let runner = Runner::builder()
        .app_name("app")
        .agent(Arc::new(Scripted(script)))
        .session_service(Arc::new(InMemorySessionService::new()))
        .build()?;
    SandboxRunner::new(runner).run(config, "user", "session", Content::new("user").with_text("go")).await
}

/// What the tools answered, in order.
pub fn answers(result: &SandboxRunResult) -> Vec<Value> {
    let parts = result.events.iter().filter_map(Event::content).flat_map(|content| &content.parts);
    parts.map(|part| serde_json::from_str(part.text().unwrap()).unwrap()).collect()
}

struct Scripted(Script);

#[async_trait]
impl Agent for Scripted {
    fn name(&self) -> &str {
        "scripted"
    }

    fn description(&self) -> &str {
        "Follows a script"
    }

    fn sub_agents(&self) -> &[Arc<dyn Agent>] {
        &[]
    }

    async fn run(&self, invocation: Arc<dyn InvocationContext>) -> Result<EventStream> {
        let call = Arc::new(Call(invocation.clone()));
        let tools = invocation.run_config().runtime_toolsets[0].toolset().tools(call.clone()).await?;
        let mut events = Vec::new();
        for (name, arguments) in &self.0 {
            let tool = tools.iter().find(|tool| tool.name() == *name);
            let tool = tool.ok_or_else(|| AdkError::agent(format!("there is no tool {name}")))?;
            let answer = tool.execute(call.clone(), arguments.clone()).await?;
            let mut event = Event::new(invocation.invocation_id());
            event.author = self.name().into();
            event.set_content(Content::new("model").with_text(answer.to_string()));
            events.push(Ok(event));
        }
        Ok(Box::pin(futures::stream::iter(events)))
    }
}

struct Call(Arc<dyn InvocationContext>);

macro_rules! from_the_invocation {
    ($($name:ident: $kind:ty),*) => {
        $(fn $name(&self) -> &$kind {
            self.0.$name()
        })*
    };
}

impl ReadonlyContext for Call {
    from_the_invocation!(
        invocation_id: str, agent_name: str, user_id: str, app_name: str, session_id: str, branch: str,
        user_content: Content
    );
}

impl CallbackContext for Call {
    fn artifacts(&self) -> Option<Arc<dyn Artifacts>> {
        None
    }
}

#[async_trait]
impl ToolContext for Call {
    fn function_call_id(&self) -> &str {
        "call"
    }

    fn actions(&self) -> EventActions {
        EventActions::default()
    }

    fn set_actions(&self, _: EventActions) {}

    async fn search_memory(&self, _: &str) -> Result<Vec<MemoryEntry>> {
        Ok(Vec::new())
    }
}
