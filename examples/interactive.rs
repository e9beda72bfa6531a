//! Streams a program's output, answers its prompt, and stops it.

use stockade::{Event, Policy, Program, Stockade};

const CODE: &str = "
import itertools, time
name = input('Name? ')
for tick in itertools.count(1):
    print('Hello,', name, tick)
    time.sleep(0.2)
";

#[tokio::main(flavor = "current_thread")]
async fn main() -> stockade::Result<()> {
    let sandbox = Stockade::new().await?.sandbox(&Policy::default()).await?;
    // Without `terminal` the program has pipes, and its errors come as `Event::Stderr`.
    let mut child = sandbox.spawn(Program::new("python", CODE).terminal(24, 80)).await?;

    let mut screen = String::new();
    while let Some(Event::Stdout(chunk)) = child.next_event().await {
        print!("{}", chunk.text());
        screen += &chunk.text();
        if let Some(stdin) = child.stdin.as_ref().filter(|_| screen.ends_with("Name? ")) {
            stdin.write("world\n").await?;
        } else if screen.contains("world 3") {
            child.cancel();
        }
    }
    println!("[{:?}]", child.wait().await?.status);
    Ok(())
}
