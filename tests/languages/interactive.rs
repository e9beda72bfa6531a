//! A playground's use of a compiled program: a conversation, and a stop button.

#[path = "../support/conversation.rs"]
mod conversation;

use conversation::{expect, tell};
use stockade::{Child, Policy, Program, Stage, Status, Stockade};

use crate::skip::has_language;

async fn start(code: &str) -> Child {
    let sandbox = Stockade::new().await.unwrap().sandbox(&Policy::default()).await.unwrap();
    sandbox.spawn(Program::new("csharp", code)).await.unwrap()
}

#[tokio::test]
async fn a_csharp_program_shows_each_prompt_before_it_is_answered() {
    if !has_language("csharp") {
        return;
    }
    let code = r#"Console.Write("Name? ");
        var name = Console.ReadLine();
        var sum = 0;
        Console.Write($"Number, {name}? ");
        while (Console.ReadLine() is string line) Console.Write($"{sum += int.Parse(line)} so far. Next? ");
        Console.WriteLine("Bye");"#;
    let mut child = start(code).await;
    for (prompt, answer) in [("Name? ", "Zoë\n"), ("Number, Zoë? ", "40\n"), ("40 so far. Next? ", "2\n")] {
        assert_eq!(expect(&mut child, "? ").await, prompt);
        tell(&child, answer).await;
    }
    assert_eq!(expect(&mut child, "? ").await, "42 so far. Next? ");
    child.stdin = None;
    assert_eq!(expect(&mut child, "\n").await, "Bye\n");
    assert!(child.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_csharp_program_is_stopped_in_mid_run() {
    if !has_language("csharp") {
        return;
    }
    let mut child =
        start(r#"for (var i = 0; ; i++) { Console.WriteLine($"tick {i}"); Thread.Sleep(20); }"#).await;
    expect(&mut child, "tick 2\n").await;
    child.cancel();
    let out = child.wait().await.unwrap();
    assert_eq!((out.status, out.stage), (Status::Cancelled, Stage::Run));
    assert!(out.stdout.text().starts_with("tick 0\ntick 1\ntick 2\n"), "{out:#?}");
}

#[tokio::test]
async fn a_program_is_stopped_while_it_compiles() {
    if !has_language("csharp") {
        return;
    }
    let child = start(r#"Thread.Sleep(20000); Console.WriteLine("ran");"#).await;
    child.cancel();
    let out = child.wait().await.unwrap();
    assert_eq!((out.status, out.stdout.written()), (Status::Cancelled, 0));
}
