//! What every built-in language must do.

use stockade::{Command, Policy, Program, Stage, Stockade};

use crate::skip::has_language;
use crate::support::{Files, Tree, assert_mentions, manifest, printed, try_run};

pub struct Sample {
    language: &'static str,
    /// Prints its first argument and a line of its input, and exits with 3.
    snippet: &'static str,
    /// The entry comes first. They print 42.
    files: Files<'static>,
    /// Has a syntax error on its second line.
    broken: &'static str,
    /// The stage that finds the error, and how it names the place.
    diagnosis: (Stage, &'static str),
}

impl Sample {
    async fn snippet(&self) {
        let program = Program::new(self.language, self.snippet).args(["-é x"]).stdin("ünï\n");
        let out = try_run(program).await.unwrap();
        assert_eq!((out.exit_code, out.stage), (3, Stage::Run), "{}", out.stderr.text());
        assert_eq!((&*out.stdout.text(), &*out.stderr.text()), ("-é x ünï\n", ""));
    }

    async fn several_files(&self) {
        let program = Program::from_files(self.language, self.files[0].0, manifest(self.files));
        assert_eq!(printed(program).await, "42\n");
    }

    async fn syntax_error(&self) {
        let out = try_run(Program::new(self.language, self.broken)).await.unwrap();
        assert_ne!(out.exit_code, 0);
        assert_eq!((out.stage, &*out.stdout.text()), (self.diagnosis.0, ""));
        assert_mentions(&out.stderr.text(), &[self.diagnosis.1]);
    }

    async fn windows_file_with_an_odd_name(&self) {
        let name = format!("-mön fichier, v2.{}", self.files[0].0.rsplit_once('.').unwrap().1);
        let tree = Tree::new(&[(&name, &format!("\u{feff}{}\r\n", self.snippet.replace('\n', "\r\n")))]);
        let out = try_run(Program::load(tree.at(&name)).unwrap().args(["a"]).stdin("b\n")).await.unwrap();
        assert_eq!((out.exit_code, &*out.stdout.text(), &*out.stderr.text()), (3, "a b\n", ""));
    }
}

macro_rules! samples {
    ($($language:ident { $($fields:tt)* })*) => {$(
        mod $language {
            use super::*;

            pub const SAMPLE: Sample = Sample { language: stringify!($language), $($fields)* };
            samples!(@ snippet several_files syntax_error windows_file_with_an_odd_name);
        }
    )*};
    (@ $($test:ident)*) => {$(
        #[tokio::test]
        async fn $test() {
            if has_language(SAMPLE.language) {
                SAMPLE.$test().await;
            }
        }
    )*};
}

samples! {
    python {
        snippet: "import sys\nprint(sys.argv[1], input())\nsys.exit(3)",
        files: &[("app.py", "from pkg.lib import N\nprint(N)"), ("pkg/lib.py", "N = 42")],
        broken: "print(1)\ndef (",
        diagnosis: (Stage::Run, "main.py\", line 2"),
    }
    bash {
        snippet: "read -r line\necho \"$1 $line\"\nexit 3",
        files: &[("app.sh", "source lib/n.sh\necho $((n))"), ("lib/n.sh", "n=42\r\n")],
        broken: "true\nfi",
        diagnosis: (Stage::Run, "main.sh: line 2"),
    }
    javascript {
        snippet: "const line = require('fs').readFileSync(0, 'utf8').trim();
            console.log(`${process.argv[2]} ${line}`);
            process.exitCode = 3;",
        files: &[
            ("app.js", "import half from './lib/half.cjs';\nconsole.log(half * (await import('./two.mjs')).two);"),
            ("lib/half.cjs", "module.exports = 21;"),
            ("two.mjs", "export const two = 2;"),
        ],
        broken: "console.log(1);\nlet = = 1;",
        diagnosis: (Stage::Run, "main.js:2"),
    }
    typescript {
        snippet: "import { readFileSync } from 'node:fs';
            const line: string = readFileSync(0, 'utf8').trim();
            console.log(`${process.argv[2]} ${line}`);
            process.exitCode = 3;",
        files: &[
            ("src/app.ts", "import { N } from '../lib';\nconsole.log(N.Answer);"),
            ("lib/index.ts", "export enum N { Answer = 42 }"),
        ],
        broken: "console.log(1);\nlet x: = 1;",
        diagnosis: (Stage::Compile, "main.ts:2"),
    }
    c {
        snippet: "#include <stdio.h>
            int main(int argc, char **argv) {
                char line[32];
                printf(\"%s %s\", argv[1], fgets(line, sizeof line, stdin));
                return 3;
            }",
        files: &[
            ("app.c", "#include <stdio.h>\n#include \"root.h\"\nint main(void) { printf(\"%g\\n\", root(1764)); }"),
            ("include/root.h", "double root(double);"),
            ("src/root.c", "#include <math.h>\ndouble root(double x) { return sqrt(x); }"),
        ],
        broken: "int main(void) {\nreturn +; }",
        diagnosis: (Stage::Compile, "main.c:2"),
    }
    cpp {
        snippet: "#include <cstdio>
            int main(int, char **argv) {
                auto *line = new char[32];
                std::printf(\"%s %s\", argv[1], std::fgets(line, 32, stdin));
                return 3;
            }",
        files: &[
            ("app.cpp", "#include <cstdio>\n#include \"n.hpp\"\nint main() { std::printf(\"%d\\n\", twice(n())); }"),
            ("n.hpp", "int n();\nauto twice(auto x) { return x * 2; }"),
            ("n.cc", "int n() { return 21; }"),
        ],
        broken: "int main() {\nreturn +; }",
        diagnosis: (Stage::Compile, "main.cpp:2"),
    }
    rust {
        snippet: "fn main() {
                let line = std::io::stdin().lines().next().unwrap().unwrap();
                println!(\"{} {line}\", std::env::args().nth(1).unwrap());
                std::process::exit(3);
            }",
        files: &[
            ("src/app.rs", "mod n;\nfn main() { println!(\"{}\", n::N); }"),
            ("src/n/mod.rs", "pub const N: u8 = 42;"),
        ],
        broken: "fn main() {\nlet = 1; }",
        diagnosis: (Stage::Compile, "main.rs:2"),
    }
    java {
        snippet: "package org.demo;
            public class Solution {
                public static void main(String[] args) {
                    System.out.println(args[0] + \" \" + new java.util.Scanner(System.in).nextLine());
                    System.exit(3);
                }
            }",
        files: &[
            (
                "src/app/App.java",
                "package app; class App { public static void main(String[] a) { System.out.println(lib.N.n); } }",
            ),
            ("src/lib/N.java", "\u{feff}package lib; public class N { public static int n = 42; }"),
        ],
        broken: "class Main {\nint = 1; }",
        diagnosis: (Stage::Compile, ".java:2"),
    }
    csharp {
        snippet: "Console.WriteLine($\"{args[0]} {Console.ReadLine()}\");\nreturn 3;",
        files: &[
            ("Program.cs", "class Program { static void Main() => Console.WriteLine(Lib.N.Find(\"a42\")); }"),
            (
                "lib/N.cs",
                "using System.Text.RegularExpressions;
                namespace Lib;
                static partial class N {
                    [GeneratedRegex(\"[0-9]+\")] private static partial Regex Digits();
                    public static string Find(string text) => Digits().Match(text).Value;
                }",
            ),
            ("obj/Debug/Generated.cs", "left by another build"),
        ],
        broken: "Console.WriteLine(1);\nint = ;",
        diagnosis: (Stage::Compile, "main.cs(2,"),
    }
}

#[tokio::test]
async fn one_sandbox_runs_several_languages_and_its_workspace_stays_empty() {
    if !has_language("typescript") {
        return;
    }
    let sandbox = Stockade::new().await.unwrap().sandbox(&Policy::default()).await.unwrap();
    for sample in [python::SAMPLE, typescript::SAMPLE, c::SAMPLE, rust::SAMPLE] {
        let program = Program::from_files(sample.language, sample.files[0].0, manifest(sample.files));
        let out = sandbox.exec(program).await.unwrap();
        assert_eq!(out.stdout.text(), "42\n", "{}", out.stderr.text());
    }
    assert_eq!(sandbox.exec(Command::shell("ls -A; echo end")).await.unwrap().stdout.text(), "end\n");
}
