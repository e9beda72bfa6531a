//! An agent's loop: one sandbox, many commands, each with a verdict of its own.

use std::time::Duration;

use stockade::{Command, Limits, Policy, Stockade};

#[tokio::main(flavor = "current_thread")]
async fn main() -> stockade::Result<()> {
    let policy = Policy::named("agent")?.idle_timeout(Duration::from_secs(600));
    let sandbox = Stockade::new().await?.sandbox(&policy).await?;
    sandbox.write_file("main.c", "#include <stdio.h>\nint main() { puts(\"built\"); }").await?;

    for line in ["cc main.c -o app", "sleep 60", "./app"] {
        let command = Command::shell(line).limits(Limits::new().timeout(Duration::from_secs(3)));
        let out = sandbox.exec(command).await?;
        println!("$ {line}\n{}{}[{:?}, {}]", out.stdout.text(), out.stderr.text(), out.status, out.exit_code);
    }
    sandbox.stop().await;
    Ok(())
}
