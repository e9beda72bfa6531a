//! Python over HTTP, beside the same interpreter with no sandbox, and the stateful interpreter.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use serde_json::json;

use crate::contenders::{command, finish};
use crate::http::plain_server;
use crate::rounds::{Contender, REST, Rounds};

const PANDAS: &str = "import pandas; print(pandas.Series([0, 1]).sum())";

pub fn latency() {
    let languages = stockade::Stockade::builder().defined_languages().unwrap();
    let found = languages.iter().find(|language| language.name() == "python").unwrap().locate().unwrap();
    let spaced = Rounds { rounds: 8, runs_per_turn: 10, pause: REST };
    compare(&spaced, found, "", "print(1)");
    if found != Path::new("/usr/bin/python3") {
        compare(&spaced, "/usr/bin/python3".as_ref(), "", "print(1)");
    }
    match std::env::var_os("STOCKADE_TOOLCHAINS").map(|tools| Path::new(&tools).join("science/bin/python3")) {
        // The pause is for the next interpreter's import.
        Some(python) => {
            let rounds = Rounds { rounds: 4, runs_per_turn: 4, pause: Duration::from_millis(800) };
            compare(&rounds, &python, "[pool]\npreload = ['pandas']", PANDAS);
        }
        None => println!("\npandas is left out. First: eval \"$(scripts/install-toolchains)\""),
    }
}

/// A warm cell through the library.
pub fn cells() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let start = async { crate::support::stockade().await.sandbox(&stockade::Policy::default()).await };
    let python = runtime.block_on(start).unwrap().interpreter();
    let cell = || assert_eq!(runtime.block_on(python.run("1 + 1")).unwrap().value.unwrap().text, "2");
    for (title, runs_per_turn, pause) in [("back to back", 250, Duration::ZERO), ("spaced", 25, REST)] {
        Rounds { rounds: 8, runs_per_turn, pause }.compare(title, 0, &mut [("a warm cell", Box::new(cell))]);
    }
}

/// The real interpreter, not a version manager's script in front of it.
fn compare(rounds: &Rounds, python: &Path, config: &str, code: &str) {
    let path = std::env::join_paths([python.parent().unwrap(), "/usr/bin".as_ref()]).unwrap();
    let (_server, mut client) =
        plain_server(config, |serve| _ = serve.env("PATH", path).env_remove("VIRTUAL_ENV"));
    let (python, job) = (python.to_str().unwrap(), json!({"language": "python", "code": code}));
    let mut contenders: [Contender<'_>; 2] = [
        ("python3 -c", Box::new(|| finish(command(&[python, "-c", code]).stdout(Stdio::null())))),
        ("POST /v1/run", Box::new(|| client.run("/v1/run", &job, "1\n"))),
    ];
    print!("\n{python}");
    rounds.compare(code.split(';').next().unwrap(), 1, &mut contenders);
}
