//! A workspace and a snippet through adk-rust's traits: `cargo run --features adk --example adk`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use adk_sandbox::workspace::{Capability, Manifest, ManifestEntry, SandboxConfig};
use adk_sandbox::{ExecRequest, Language, SandboxBackend};
use stockade::adk::{Backend, Client};
use stockade::{Policy, Snapshots, Stockade};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (stockade, policy) = (Stockade::new().await?, Policy::named("agent")?);
    let folder = tempfile::tempdir()?;
    let client = Client::new(stockade.clone(), policy.clone()).snapshots(Snapshots::open(&folder)?);

    let script = ManifestEntry::File { path: "answer.py".into(), content: "print(6 * 7)".into() };
    let capabilities = HashSet::from([Capability::Shell, Capability::Filesystem]);
    let config = SandboxConfig::new(Arc::new(client), Manifest::new(vec![script]), capabilities);

    // Given this configuration, adk-runner's `SandboxRunner` makes such calls for an agent.
    let client = config.client;
    let handle = client.provision(&config.manifest).await?;
    client.start(&handle).await?.exec_command("python3 answer.py > answer.txt", None).await?;
    let snapshot = client.snapshot(&handle).await?;
    client.stop(&handle).await?;

    let handle = client.resume(&snapshot).await?;
    let answer = client.start(&handle).await?.read_file("answer.txt").await?;
    print!("the resumed workspace holds {}", String::from_utf8(answer)?);
    client.stop(&handle).await?;

    let request = ExecRequest {
        language: Language::Python,
        code: "print(input()[::-1])".into(),
        stdin: Some("olleh".into()),
        timeout: Duration::from_secs(30),
        memory_limit_mb: Some(128),
        env: HashMap::new(),
    };
    print!("the backend says {}", Backend::new(stockade, policy).execute(request).await?.stdout);
    Ok(())
}
