//! Runs one snippet in a sandbox of its own.

use stockade::{Policy, Program, Stockade};

#[tokio::main(flavor = "current_thread")]
async fn main() -> stockade::Result<()> {
    let stockade = Stockade::new().await?;
    let out = stockade.run(&Policy::default(), Program::new("python", "print(6 * 7)")).await?;
    print!("{}", out.stdout.text());
    eprint!("{}", out.stderr.text());
    Ok(())
}
