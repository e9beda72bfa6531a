//! Writes, patches, streams, lists and removes files in a sandbox.

use stockade::{Command, ErrorCode, Policy, Stockade};

const PATCH: &str = "\
--- a/src/greet.sh
+++ b/src/greet.sh
@@ -1 +1 @@
-echo Hello
+echo \"Hello, $(cat name)\"
";

#[tokio::main(flavor = "current_thread")]
async fn main() -> stockade::Result<()> {
    let sandbox = Stockade::new().await?.sandbox(&Policy::default()).await?;

    sandbox.write_file("src/greet.sh", "echo Hello\n").await?;
    for change in sandbox.apply_patch(PATCH).await? {
        println!("{:?} {:?}", change.kind, change.path);
    }

    let mut writer = sandbox.create_file("name").await?;
    for chunk in ["wor", "ld"] {
        writer.write(chunk).await?;
    }
    writer.finish().await?;

    sandbox.exec(Command::shell("sh src/greet.sh > greeting")).await?;
    let mut reader = sandbox.open_file("greeting").await?;
    while let Some(chunk) = reader.next_chunk().await? {
        print!("{}", String::from_utf8_lossy(&chunk));
    }

    match sandbox.remove("src").await {
        Err(error) if error.code() == ErrorCode::NotEmpty => sandbox.remove_all("src").await?,
        other => other?,
    }
    for entry in sandbox.list_dir(".").await? {
        println!("{:o} {:>4} {:?}", entry.mode, entry.size, entry.name);
    }
    Ok(())
}
