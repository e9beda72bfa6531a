//! Saves a workspace, and tries two things from that point in sandboxes of their own.

use stockade::{Command, Policy, Snapshots, Stockade};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (stockade, policy) = (Stockade::new().await?, Policy::default());
    let folder = tempfile::tempdir()?;
    let snapshots = Snapshots::open(&folder)?;

    let sandbox = stockade.sandbox(&policy).await?;
    sandbox.exec(Command::shell("seq 100 > numbers")).await?;
    let snapshot = snapshots.save(&sandbox).await?;
    sandbox.stop().await;
    println!("saved {} bytes in {}", snapshot.size, snapshots.path(&snapshot.id)?.display());

    for line in ["sed -i 11,100d numbers; wc -l numbers", "wc -l numbers"] {
        let resumed = snapshots.resume(&stockade, &policy, &snapshot.id).await?;
        print!("{}", resumed.exec(Command::shell(line)).await?.stdout.text());
    }
    Ok(snapshots.delete(&snapshot.id)?)
}
