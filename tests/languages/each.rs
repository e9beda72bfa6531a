//! What every built-in language must do.

use stockade::{Command, ExecOutput, Limits, Policy, Program, Stage, Status, Stockade};

use crate::skip::{has_language, skip};
use crate::support::{Files, Tree, assert_mentions, manifest, try_run, try_run_under};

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
    /// Fills 400 MB or more, and then ends.
    hog: &'static str,
}

fn strict() -> Policy {
    Policy::named("strict").unwrap()
}

impl Sample {
    /// `program` is the snippet in some form.
    async fn echoes(&self, policy: &Policy, program: Program) {
        // SQLite's shell takes arguments as further statements.
        let (args, expected) =
            if self.language == "sql" { (None, "ünï\n") } else { (Some("-é x"), "-é x ünï\n") };
        let out = try_run_under(policy, program.args(args).stdin("ünï\n")).await.unwrap();
        assert_eq!((out.exit_code, out.stage), (3, Stage::Run), "{}", out.stderr.text());
        assert_eq!((&*out.stdout.text(), &*out.stderr.text()), (expected, ""));
    }

    async fn snippet(&self) {
        self.echoes(&Policy::default(), Program::new(self.language, self.snippet)).await;
    }

    fn project(&self) -> Program {
        Program::from_files(self.language, self.files[0].0, manifest(self.files))
    }

    async fn several_files(&self) {
        assert_prints_42(&try_run_under(&strict(), self.project()).await.unwrap());
    }

    async fn memory_limit(&self) {
        let program = Program::new(self.language, self.hog).limits(Limits::new().memory(128 << 20));
        let out = try_run(program).await.unwrap();
        assert_eq!((out.status, out.stage), (Status::MemoryLimit, Stage::Run), "{}", out.stderr.text());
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
        self.echoes(&Policy::default(), Program::load(tree.at(&name)).unwrap()).await;
    }
}

#[track_caller]
fn assert_prints_42(out: &ExecOutput) {
    assert_eq!((out.exit_code, &*out.stdout.text()), (0, "42\n"), "{}\n{out:?}", out.stderr.text());
}

macro_rules! samples {
    ($($(#[$heavy:meta])? $language:ident { $($fields:tt)* })*) => {$(
        mod $language {
            use super::*;

            pub const SAMPLE: Sample = Sample { language: stringify!($language), $($fields)* };
            samples!(@ snippet $($heavy)?);
            samples!(@ several_files $($heavy)?);
            samples!(@ syntax_error $($heavy)?);
            samples!(@ memory_limit $($heavy)?);
            samples!(@ windows_file_with_an_odd_name $($heavy)?);
        }
    )*};
    (@ $test:ident $($heavy:meta)?) => {
        #[tokio::test]
        $(#[$heavy])?
        async fn $test() {
            if has_language(SAMPLE.language) {
                SAMPLE.$test().await;
            }
        }
    };
}

samples! {
    python {
        snippet: "import sys\nprint(sys.argv[1], input())\nsys.exit(3)",
        files: &[("app.py", "from pkg.lib import N\nprint(N)"), ("pkg/lib.py", "N = 42")],
        broken: "print(1)\ndef (",
        diagnosis: (Stage::Run, "main.py\", line 2"),
        hog: "b'x' * int('400000000')",
    }
    bash {
        snippet: "read -r line\necho \"$1 $line\"\nexit 3",
        files: &[("app.sh", "source lib/n.sh\necho $((n))"), ("lib/n.sh", "n=42\r\n")],
        broken: "true\nfi",
        diagnosis: (Stage::Run, "main.sh: line 2"),
        hog: "printf -v held '%400000000s' ''",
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
        hog: "const held = [];\nfor (let i = 0; i < 6400; i++) held.push(new Array(8192).fill(0.5));",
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
        hog: "const held = [];\nfor (let i = 0; i < 6400; i++) held.push(new Array(8192).fill(0.5));",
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
        hog: "volatile char held[400000000];
            int main(void) { for (int i = 0; i < sizeof held; i += 4096) held[i] = 1; }",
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
        hog: "#include <vector>\nstd::vector<char> held(400000000, 1);\nint main() {}",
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
        hog: "fn main() { std::hint::black_box(vec![1u8; 400_000_000]); }",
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
        hog: "class Main { static long[] held = new long[100000000]; public static void main(String[] a) {} }",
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
        hog: "Array.Fill(new byte[400000000], (byte)1);",
    }
    #[ignore = "its toolchain is heavy"]
    go {
        snippet: "package main
            import (\"fmt\"; \"os\")
            func main() { var line string; fmt.Scan(&line); fmt.Println(os.Args[1], line); os.Exit(3) }",
        files: &[
            ("app.go", "package main\nimport \"fmt\"\nfunc main() { fmt.Println(n) }"),
            ("n.go", "package main\nconst n = 42"),
            ("n_test.go", "package main_test"),
        ],
        broken: "package main\nfunc (",
        diagnosis: (Stage::Compile, "main.go:2"),
        hog: "package main
            func main() { held := make([]byte, 400000000); for i := range held { held[i] = 1 } }",
    }
    ruby {
        snippet: "puts \"#{ARGV[0]} #{STDIN.gets}\"\nexit 3",
        files: &[
            ("app.rb", "require 'lib/n'\nputs N"),
            ("lib/n.rb", "N = 42"),
        ],
        broken: "puts 1\nend",
        diagnosis: (Stage::Run, "main.rb:2"),
        hog: "held = 'x' * 400_000_000",
    }
    php {
        snippet: "<?php\necho $argv[1], ' ', fgets(STDIN);\nexit(3);",
        files: &[
            ("app.php", "<?php require 'lib/n.php'; echo N, PHP_EOL;"),
            ("lib/n.php", "\u{feff}<?php const N = 42;"),
        ],
        broken: "<?php echo 1;\n$x = ;",
        diagnosis: (Stage::Run, "main.php on line 2"),
        hog: "<?php $held = str_repeat('x', 400000000);",
    }
    perl {
        snippet: "#!/usr/bin/perl\nprint \"$ARGV[0] \", scalar <STDIN>;\nexit 3;",
        files: &[
            ("app.pl", "use Deep::N;\nprint Deep::N::n(), \"\\n\";"),
            ("lib/Deep/N.pm", "package Deep::N;\nsub n { 42 }\n1;"),
        ],
        broken: "print 1;\nmy $x = ;",
        diagnosis: (Stage::Run, "main.pl line 2"),
        hog: "my $size = 400_000_000;\nmy $held = 'x' x $size;",
    }
    lua {
        snippet: "print(arg[1] .. ' ' .. io.read())\nos.exit(3)",
        files: &[
            ("app.lua", "print(require('lib').n)"),
            ("lib/init.lua", "return { n = 42 }"),
        ],
        broken: "print(1)\nx = = 1",
        diagnosis: (Stage::Run, "main.lua:2"),
        hog: "local held = string.rep(string.rep('x', 1000), 400000)",
    }
    #[ignore = "its toolchain is heavy"]
    r {
        snippet: "writeLines(paste(commandArgs(TRUE)[1], readLines('stdin')))\nquit(status = 3)",
        files: &[
            ("app.R", "source('lib/n.R')\nwriteLines(format(n))"),
            ("lib/n.R", "n <- 42"),
        ],
        broken: "x <- 1\nx <- )",
        diagnosis: (Stage::Run, "unexpected ')'"),
        hog: "held <- rep(1.5, 5e7)",
    }
    #[ignore = "its toolchain is heavy"]
    kotlin {
        snippet: "package org.demo
            fun main(args: Array<String>) { println(\"${args[0]} ${readLine()}\"); System.exit(3) }",
        files: &[
            ("src/App.kt", "fun main() = println(lib.n)"),
            ("src/lib/N.kt", "package lib\nval n = listOf(40, 2).sum()"),
        ],
        broken: "fun main() {\nval = 1 }",
        diagnosis: (Stage::Compile, "main.kt:2"),
        hog: "fun main() = println(LongArray(100000000).size)",
    }
    #[ignore = "its toolchain is heavy"]
    haskell {
        snippet: "import System.Environment\nimport System.Exit\n\
            main = do { [a] <- getArgs; l <- getLine; putStrLn (a ++ ' ' : l); exitWith (ExitFailure 3) }",
        files: &[
            ("app/App.hs", "import Lib.N\nimport Two\nmain = print (n * two)"),
            ("app/Two.hs", "module Two where\ntwo = 2"),
            ("src/Lib/N.hs", "module Lib.N where\nn = 21"),
        ],
        broken: "main = print 1\nx = = 1",
        diagnosis: (Stage::Compile, "main.hs:2"),
        hog: "import Foreign\nmain = mallocBytes 400000000 >>= \\held -> fillBytes held 1 400000000",
    }
    pascal {
        snippet: "var line: string;\nbegin readln(line); writeln(paramstr(1), ' ', line); halt(3) end.",
        files: &[
            ("app.pas", "uses sysutils, answer;\nbegin writeln(inttostr(n)) end."),
            ("lib/answer.pas", "unit answer;\ninterface const n = 42;\nimplementation end."),
        ],
        broken: "begin\nwriteln(; end.",
        diagnosis: (Stage::Compile, "main.pas(2,"),
        hog: "var held: array of byte;\nbegin setlength(held, 400000000); fillchar(held[0], 400000000, 1) end.",
    }
    fortran {
        snippet: "character(32) :: word, line
            call get_command_argument(1, word)
            read '(a)', line
            print '(3a)', trim(word), ' ', trim(line)
            call exit(3)
            end",
        files: &[
            ("app.f90", "use a\nprint '(i0)', n()\nend"),
            ("a.f90", "module a\nuse b\ncontains\ninteger function n()\nn = 2 * half\nend\nend"),
            ("lib/b.f90", "module b\ninteger :: half = 21\nend"),
        ],
        broken: "print *, 1\nx = = 1\nend",
        diagnosis: (Stage::Compile, "main.f90:2"),
        hog: "integer, allocatable, volatile :: held(:)\nallocate(held(100000000))\nheld = 1\nend",
    }
    sql {
        snippet: "create table input(line);\n.import /dev/stdin input\nselect line from input;\n.exit 3",
        files: &[
            ("app.sql", ".read lib/schema.sql\nselect sum(n) from numbers;"),
            ("lib/schema.sql", "create table numbers(n);\ninsert into numbers values (40), (2);"),
        ],
        broken: "create table t(n);\nselec 1;\nselect 2;",
        diagnosis: (Stage::Run, "line 2"),
        hog: "create table held as select zeroblob(1000000) from generate_series(1, 400);",
    }
}

#[tokio::test]
#[ignore = "its toolchain is heavy"]
async fn a_go_module_builds_where_locks_are_refused() {
    if !has_language("go") {
        return;
    }
    let files = [
        ("go.mod", "\u{feff}module example.test/app\r\n\r\ngo 1.19\r\n"),
        ("go.sum", ""),
        (
            "cmd/app/main.go",
            "package main\nimport (\"fmt\"; \"example.test/app/lib\")\nfunc main() { fmt.Println(lib.N) }",
        ),
        ("lib/n.go", "package lib\nconst N = 42"),
    ];
    let program = Program::from_files("go", "cmd/app/main.go", manifest(&files));
    assert_prints_42(&try_run_under(&strict(), program).await.unwrap());
}

#[tokio::test]
#[ignore = "it needs the image with every toolchain"]
async fn with_tools_in_an_image() {
    let Some(folder) = std::env::var("STOCKADE_TEST_IMAGES").ok() else {
        return skip("there are no test images");
    };
    let cache = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let stockade = Stockade::builder().image_cache(cache.path().join("images")).build().await.unwrap();
    let policy = strict().image(format!("oci:{folder}/debian:tools"));
    let scripts =
        [python::SAMPLE, ruby::SAMPLE, php::SAMPLE, perl::SAMPLE, lua::SAMPLE, r::SAMPLE, sql::SAMPLE];
    let compiled = [
        c::SAMPLE,
        java::SAMPLE,
        go::SAMPLE,
        kotlin::SAMPLE,
        haskell::SAMPLE,
        pascal::SAMPLE,
        fortran::SAMPLE,
    ];
    for sample in scripts.into_iter().chain(compiled) {
        assert_prints_42(&stockade.run(&policy, sample.project()).await.unwrap());
    }
}

async fn case_passes(language: &str) {
    if !has_language(language) {
        return;
    }
    let folder = format!("{}/tests/languages/cases/lang-{language}", env!("CARGO_MANIFEST_DIR"));
    let out = try_run(Program::load(&folder).unwrap()).await.unwrap();
    let expected = std::fs::read_to_string(format!("{folder}/expected.txt")).unwrap();
    assert_eq!((out.exit_code, &*out.stdout.text()), (0, &*expected), "{}", out.stderr.text());
}

#[tokio::test]
async fn folders_in_php_and_ruby_run() {
    case_passes("php").await;
    case_passes("ruby").await;
}

#[tokio::test]
#[ignore = "its toolchain is heavy"]
async fn a_folder_in_go_runs() {
    case_passes("go").await;
}

#[tokio::test]
async fn one_sandbox_runs_several_languages_and_its_workspace_stays_empty() {
    if !has_language("typescript") {
        return;
    }
    let sandbox = Stockade::new().await.unwrap().sandbox(&Policy::default()).await.unwrap();
    for sample in [python::SAMPLE, typescript::SAMPLE, c::SAMPLE, rust::SAMPLE, perl::SAMPLE] {
        assert_prints_42(&sandbox.exec(sample.project()).await.unwrap());
    }
    assert_eq!(sandbox.exec(Command::shell("ls -A; echo end")).await.unwrap().stdout.text(), "end\n");
}
