//! Compiling and running a small program, beside the same toolchain with no sandbox.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use serde_json::json;

use crate::contenders::{Library, command, finish, stockade, stockade_exec};
use crate::http::plain_server;
use crate::rounds::{Contender, REST, Rounds};
use crate::support;

/// Each prints its `NUMBER`, which makes every source a new one.
const CPP: &str = "#include <bits/stdc++.h>
using namespace std;
int main() { vector<long> all{1 << 30, NUMBER}; sort(all.begin(), all.end()); cout << all[0] << endl; }";
const JAVA: &str = r#"import java.util.*;
public class Main { public static void main(String[] args) {
    List<Integer> all = new ArrayList<>(List.of(1 << 30, NUMBER)); Collections.sort(all); System.out.println(all.get(0));
} }"#;
const CSHARP: &str = "using System; using System.Linq;
Console.WriteLine(new[] { 1 << 30, NUMBER }.OrderBy(number => number).First());";
const GO: &str = r#"package main
import ("fmt"; "sort")
func main() { all := []int{1 << 30, NUMBER}; sort.Ints(all); fmt.Println(all[0]) }"#;

/// With none of the source generators that the SDK would load, which would double its time.
const BARE_CSHARP: &str = r#"
set -- "$0" "${0%/*}"/sdk/*/Roslyn/bincore/csc.dll
for file in "${0%/*}"/packs/Microsoft.NETCore.App.Ref/*/ref/*/*.dll; do set -- "$@" "-reference:$file"; done
echo '{"runtimeOptions": {"framework": {"name": "Microsoft.NETCore.App", "version": "6.0.0"}, "rollForward": "LatestMajor"}}' \
    >main.runtimeconfig.json
"$@" -nologo -noconfig -optimize -out:main.dll main.cs && exec "$0" main.dll"#;

/// The language, its file, its source, and a script that compiles and runs that with the toolchain `$0`.
const LANGUAGES: [(&str, &str, &str, &str); 4] = [
    ("cpp", "main.cpp", CPP, r#""$0" -O2 main.cpp -o main && exec ./main"#),
    ("java", "Main.java", JAVA, r#""$0" Main.java && exec "${0%/*}"/java Main"#),
    ("csharp", "main.cs", CSHARP, BARE_CSHARP),
    ("go", "main.go", GO, r#"GOCACHE=$PWD/cache exec "$0" run main.go"#),
];

fn source(template: &str, number: u32) -> String {
    template.replace("NUMBER", &number.to_string())
}

/// The first run of each contender is not timed. It builds the prebuilt files, and fills Go's cache.
pub fn new_sources() {
    let (library, (_server, mut client)) = (Library::new(|builder| builder), plain_server("", |_| ()));
    for (language, file, template, script) in LANGUAGES {
        let Ok(program) = library.stockade.language(language).unwrap().locate().map(PathBuf::from) else {
            println!("\n{language} is not installed, so it is not measured");
            continue;
        };
        let (folder, [mut outside, mut inside]) = (tempfile::tempdir().unwrap(), [1.., 1_000_000..]);
        let bare = || {
            std::fs::write(folder.path().join(file), source(template, outside.next().unwrap())).unwrap();
            finish(command(&["sh", "-c", script]).arg(&program).current_dir(&folder).stdout(Stdio::null()));
        };
        let over_http = || {
            let number = inside.next().unwrap();
            let job = json!({"language": language, "code": source(template, number)});
            client.run("/v1/run", &job, &format!("{number}\n"));
        };
        let mut contenders: [Contender<'_>; 2] =
            [("no sandbox", Box::new(bare)), ("over HTTP", Box::new(over_http))];
        // Long enough for the pool to start the next compiler.
        let spaced = Rounds { rounds: 7, runs_per_turn: 1, pause: Duration::from_millis(1500) };
        spaced.compare(&format!("a new {language} source"), 1, &mut contenders);
        if language == "csharp" {
            Rounds { rounds: 3, runs_per_turn: 5, pause: Duration::ZERO }.compare(
                "the same, back to back",
                1,
                &mut contenders,
            );
        }
    }
}

pub fn known_source() {
    const ROUNDS: Rounds = Rounds { rounds: 10, runs_per_turn: 10, pause: REST };
    let (code, folder, cache) = (source(CPP, 1), support::public_folder(), tempfile::tempdir().unwrap());
    let [file, binary] = ["main.cpp", "main"].map(|name| folder.path().join(name));
    std::fs::write(&file, &code).unwrap();
    finish(command(&["c++", "-O2", "-o"]).args([&binary, &file]));

    let (server, mut client) = plain_server("", |_| ());
    let sandbox = client.json("POST", "/v1/sandboxes", &json!({}));
    let exec = format!("/v1/sandboxes/{}/exec", sandbox["id"].as_str().unwrap());
    client.run(&exec, &json!({"command": ["c++", "-O2", "-xc++", "-omain", "-"], "stdin": code}), "");
    let mut other = client.another(&server);
    let mut contenders: [Contender<'_>; 2] = [
        ("exec", Box::new(|| client.run(&exec, &json!({"command": ["./main"]}), "1\n"))),
        (
            "POST /v1/run of its source",
            Box::new(|| other.run("/v1/run", &json!({"language": "cpp", "code": code}), "1\n")),
        ),
    ];
    ROUNDS.compare("a C++ program, compiled before", 1, &mut contenders);

    let quiet = |command: &mut std::process::Command, last: &Path| {
        finish(command.arg(last).env("XDG_CACHE_HOME", cache.path()).stdout(Stdio::null()))
    };
    let mut contenders: [Contender<'_>; 2] = [
        (
            "stockade exec",
            Box::new(|| quiet(stockade_exec().arg("--ro").arg(folder.path()).arg("--"), &binary)),
        ),
        ("stockade run of its source", Box::new(|| quiet(&mut stockade("run"), &file))),
    ];
    ROUNDS.compare("the same with the command", 1, &mut contenders);
}
