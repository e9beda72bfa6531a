//! Snippets, their limits, and what the backend says of itself.

use std::collections::HashMap;
use std::time::Duration;

use adk_sandbox::{ExecRequest, Language, SandboxBackend, SandboxError};
use stockade::adk::Backend;
use stockade::{Layer, Limits, Policy};

use crate::rig::{MIB, assert_has, policy};
use crate::support::{self, WAIT_TIMEOUT};

const HOG: &str = "b'x' * (128 << 20)";

async fn backend(policy: Policy) -> Backend {
    Backend::new(support::stockade().await, policy)
}

fn request(language: Language, code: &str) -> ExecRequest {
    let (code, env) = (code.into(), HashMap::new());
    ExecRequest { language, code, stdin: None, timeout: WAIT_TIMEOUT, memory_limit_mb: None, env }
}

#[tokio::test]
async fn each_language_gets_its_input_and_variables() {
    let backend = backend(policy()).await;
    let node = "console.log(require('fs').readFileSync(0, 'utf8') + process.env.WHO); process.exitCode = 3";
    let typed = format!("declare var require: any, process: any;\n{node}");
    let rust = r#"fn main() {
        println!("{}{}", std::io::read_to_string(std::io::stdin()).unwrap(), std::env::var("WHO").unwrap());
        std::process::exit(3)
    }"#;
    let programs = [
        (Language::Command, r#"echo "$(cat)$WHO"; exit 3"#),
        (Language::Python, "import os; print(input() + os.environ['WHO']); exit(3)"),
        (Language::JavaScript, node),
        (Language::TypeScript, &typed),
        (Language::Rust, rust),
    ];
    for (language, code) in programs {
        let (stdin, env) = (Some("hello ".into()), [("WHO".into(), "world".into())].into());
        let result = backend.execute(ExecRequest { stdin, env, ..request(language, code) }).await;
        if backend.capabilities().supported_languages.contains(&language) {
            let out = result.unwrap();
            assert_eq!((&*out.stdout, &*out.stderr, out.exit_code), ("hello world\n", "", 3), "{language}");
        } else {
            assert!(matches!(result, Err(SandboxError::BackendUnavailable(_))), "{language}: {result:?}");
            support::skip(&format!("{language} is not installed"));
        }
    }
}

#[tokio::test]
async fn a_compile_error_and_a_refusal_are_results() {
    let backend = backend(policy()).await;
    let out = backend.execute(request(Language::Rust, "fn main() { missing() }")).await.unwrap();
    assert_eq!(out.exit_code, 1);
    assert_has(out.stderr, "cannot find function `missing`");
    let out = backend.execute(request(Language::Command, "unshare --user true")).await.unwrap();
    assert_has(out.stderr, "stockade: refused the system call unshare");
}

#[tokio::test]
async fn a_command_has_no_login_variables_unless_the_request_sets_them() {
    let backend = backend(policy()).await;
    let bare = request(Language::Command, r#"echo "${HOME-_}${USER-_}${SHELL-_}${TERM-_}${LANG-_}""#);
    assert_eq!(backend.execute(bare.clone()).await.unwrap().stdout, "_____\n");
    let env = [("HOME".into(), "/tmp".into()), ("LANG".into(), "C".into())].into();
    assert_eq!(backend.execute(ExecRequest { env, ..bare }).await.unwrap().stdout, "/tmp___C\n");
}

#[tokio::test]
async fn the_narrower_timeout_holds_and_is_an_error() {
    let (short, long) = (Duration::from_millis(20), Duration::MAX);
    let (sleep, compile) = ((Language::Command, "sleep 300"), (Language::Rust, "fn main() {}"));
    for (own, timeout, (language, code)) in
        [(long, short, sleep), (short, long, sleep), (long, short, compile)]
    {
        let backend = backend(policy().limits(Limits::new().timeout(own))).await;
        let result = backend.execute(ExecRequest { timeout, ..request(language, code) }).await;
        assert!(matches!(result, Err(SandboxError::Timeout { timeout }) if timeout == short), "{result:?}");
    }
}

#[tokio::test]
async fn the_narrower_memory_limit_holds_and_is_an_error() {
    let backend = backend(policy().limits(Limits::new().memory(64 * MIB))).await;
    for (memory_limit_mb, held) in [(None, 64), (Some(32), 32), (Some(u32::MAX), 64)] {
        let result = backend.execute(ExecRequest { memory_limit_mb, ..request(Language::Python, HOG) }).await;
        assert!(
            matches!(result, Err(SandboxError::MemoryExceeded { limit_mb }) if limit_mb == held),
            "{result:?}"
        );
    }
}

#[tokio::test]
async fn a_bad_request_is_invalid() {
    let backend = backend(policy()).await;
    let plain = request(Language::Command, "true");
    let requests = [
        request(Language::Wasm, "(module)"),
        request(Language::Command, "echo \0"),
        request(Language::Command, &"#".repeat(128 << 10)),
        ExecRequest { env: [("A=B".into(), String::new())].into(), ..plain.clone() },
        ExecRequest { memory_limit_mb: Some(0), ..plain },
    ];
    for request in requests {
        let result = backend.execute(request).await;
        assert!(matches!(result, Err(SandboxError::InvalidRequest(_))), "{result:?}");
    }
    assert!(!backend.capabilities().supported_languages.contains(&Language::Wasm));
}

#[tokio::test]
async fn the_capabilities_are_what_a_guest_meets() {
    let canary = support::public_folder();
    let look = format!(
        "import os, socket; print(os.path.exists({:?}), os.access('/usr', os.W_OK), socket.if_nameindex(), \
         'CARGO_MANIFEST_DIR' in os.environ)",
        canary.path()
    );
    let cases = [
        (None, "namespaces+seccomp+landlock+cgroup"),
        (Some(Layer::Landlock), "namespaces+seccomp+cgroup"),
        (Some(Layer::Cgroup), "namespaces+seccomp+landlock"),
    ];
    for (waived, class) in cases {
        let builder = waived.into_iter().fold(support::builder(), stockade::Builder::without);
        let backend = Backend::new(builder.build().await.unwrap(), policy());
        let (said, name) = (backend.capabilities(), backend.name());
        assert_eq!((name, &*said.isolation_class), ("stockade", class));

        let limits = said.enforced_limits;
        let hog =
            backend.execute(ExecRequest { memory_limit_mb: Some(32), ..request(Language::Python, HOG) });
        assert_eq!(limits.memory, matches!(hog.await, Err(SandboxError::MemoryExceeded { .. })), "{class}");
        assert!(limits.filesystem_read_isolation && limits.filesystem_write_isolation);
        assert!(limits.network_isolation && limits.environment_isolation && limits.timeout);
        let out = backend.execute(request(Language::Python, &look)).await.unwrap();
        assert_eq!(out.stdout, "False False [(1, 'lo')] False\n", "{out:?}");
    }
}

#[tokio::test]
async fn a_policy_with_an_allowlist_claims_no_network_isolation() {
    let backend = Backend::new(support::stockade().await, policy().allow_host("a.test"));
    assert!(!backend.capabilities().enforced_limits.network_isolation);
}
