//! One snippet, in a sandbox of its own.

use std::time::Duration;

use adk_sandbox::{
    BackendCapabilities, EnforcedLimits, ExecRequest, ExecResult, Language, SandboxBackend, SandboxError,
};
use async_trait::async_trait;

use super::stderr;
use crate::{Command, Error, ErrorCode, Layer, Limits, Policy, Program, Stage, Status, Stockade, Task};

const MIB: u64 = 1 << 20;
/// Each one's `Display` form is also its name in Stockade.
const PROGRAM_LANGUAGES: [Language; 4] =
    [Language::Rust, Language::Python, Language::JavaScript, Language::TypeScript];
/// adk-rust promises that a command has none of these, unless the request sets it.
const UNSET_VARIABLES: [&str; 5] = ["HOME", "USER", "SHELL", "TERM", "LANG"];

/// A `SandboxBackend` that runs each request in a new sandbox.
///
/// Where both the request and the policy set a limit, the lower one applies.
#[derive(Debug, Clone)]
pub struct Backend {
    stockade: Stockade,
    policy: Policy,
}

impl Backend {
    /// A backend whose every request runs under `policy`.
    pub fn new(stockade: Stockade, policy: Policy) -> Self {
        Self { stockade, policy }
    }

    /// Only a sandbox can tell what an image has, so a language that it lacks fails when it is run.
    fn is_installed(&self, language: Language) -> bool {
        let (name, has_image) = (language.to_string(), self.policy.image_name().is_some());
        self.stockade
            .languages()
            .iter()
            .any(|known| known.name() == name && (has_image || known.locate().is_ok()))
    }

    /// As in adk-rust's own backend, the compiler and the program each get the whole timeout.
    fn policy_for(&self, request: &ExecRequest) -> Policy {
        let timeout_for = |stage| {
            let max = self.policy.limits_of(stage).timeout.unwrap_or(Duration::MAX);
            Limits::new().timeout(request.timeout.max(Duration::from_millis(1)).min(max))
        };
        let mut run = timeout_for(Stage::Run);
        let asked = request.memory_limit_mb.map(|limit| u64::from(limit) * MIB);
        run.memory = asked.into_iter().chain(self.policy.limits_of(Stage::Run).memory).min();
        self.policy.clone().limits(run).stage_limits(Stage::Compile, timeout_for(Stage::Compile))
    }
}

#[async_trait]
impl SandboxBackend for Backend {
    fn name(&self) -> &str {
        "stockade"
    }

    fn capabilities(&self) -> BackendCapabilities {
        let installed = PROGRAM_LANGUAGES.into_iter().filter(|language| self.is_installed(*language));
        let layers = [Layer::Namespaces, Layer::Seccomp, Layer::Landlock, Layer::Cgroup];
        let applied = layers.into_iter().filter(|layer| !self.stockade.waives(*layer));
        BackendCapabilities {
            supported_languages: installed.chain([Language::Command]).collect(),
            isolation_class: applied.map(|layer| layer.to_string()).collect::<Vec<_>>().join("+"),
            // Only `memory` depends on a layer that can be waived.
            enforced_limits: EnforcedLimits {
                timeout: true,
                memory: !self.stockade.waives(Layer::Cgroup),
                network_isolation: !self.policy.has_network(),
                filesystem_write_isolation: true,
                filesystem_read_isolation: true,
                environment_isolation: true,
            },
        }
    }

    async fn execute(&self, request: ExecRequest) -> Result<ExecResult, SandboxError> {
        if request.memory_limit_mb == Some(0) {
            return Err(SandboxError::InvalidRequest(
                "memory_limit_mb is 0. Give at least 1, or none".into(),
            ));
        }
        let policy = self.policy_for(&request);
        let out =
            self.stockade.run(&policy, task(request)?).await.map_err(|error| to_sandbox_error(&error))?;
        let limits = policy.limits_of(out.stage);
        match out.status {
            Status::TimedOut => Err(SandboxError::Timeout { timeout: limits.timeout.unwrap_or_default() }),
            Status::MemoryLimit => {
                let limit_mb = limits.memory.unwrap_or_default().div_ceil(MIB).try_into().unwrap_or(u32::MAX);
                Err(SandboxError::MemoryExceeded { limit_mb })
            }
            _ => Ok(ExecResult {
                stdout: out.stdout.text().into_owned(),
                stderr: stderr::with_notes(&out),
                exit_code: out.exit_code,
                duration: out.duration,
            }),
        }
    }
}

fn task(ExecRequest { language, code, stdin, env, .. }: ExecRequest) -> Result<Task, SandboxError> {
    let (stdin, env) = (stdin.unwrap_or_default(), env.into_iter());
    match language {
        Language::Command => {
            let shell = Command::new("/bin/sh").args(["-c", "--", &code]).stdin(stdin);
            let bare = UNSET_VARIABLES.into_iter().fold(shell, Command::env_remove);
            Ok(env.fold(bare, |command, (name, value)| command.env(name, value)).into())
        }
        Language::Wasm => Err(SandboxError::InvalidRequest(
            "Stockade does not run Wasm modules. Use another language, or adk-sandbox's WasmBackend".into(),
        )),
        Language::Rust | Language::Python | Language::JavaScript | Language::TypeScript => {
            let program = Program::new(language.to_string(), code).stdin(stdin);
            Ok(env.fold(program, |program, (name, value)| program.env(name, value)).into())
        }
    }
}

fn to_sandbox_error(error: &Error) -> SandboxError {
    let message = error.to_string();
    match error.code() {
        ErrorCode::InvalidRequest | ErrorCode::TooLarge => SandboxError::InvalidRequest(message),
        ErrorCode::InvalidPolicy => SandboxError::PolicyViolation(message),
        ErrorCode::LanguageUnavailable | ErrorCode::LayerUnavailable => {
            SandboxError::BackendUnavailable(message)
        }
        _ => SandboxError::ExecutionFailed(message),
    }
}
