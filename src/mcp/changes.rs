//! The tool that lists what is held back for review. No tool applies it: only the user does, outside the connection.

use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use stockade::Result;

use super::ToolResult;
use super::session::ToolContext;
use crate::console::changes::summary;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListChanges {}

impl ListChanges {
    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        let changes = context.sandbox.changes().await?;
        result.push_text(&match &changes.id {
            None => "No change waits for the user.".into(),
            Some(id) => format!(
                "These wait for the user, who sees them with `stockade changes show {id}` and can then apply them. \
                 The next change gives them another id.\n{}",
                summary(&changes).join("\n")
            ),
        });
        Ok(())
    }
}
