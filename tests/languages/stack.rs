//! Deep recursion, which `limits.stack` bounds in every language that has a stack of a fixed size.

use stockade::{Limits, Policy, Program, Stage, Status};

use crate::skip::has_language;
use crate::support::{printed, try_run, try_run_under};

/// `code` prints "deep" from a depth that 8 MiB cannot hold.
async fn needs_more_stack(language: &str, code: &str) {
    if !has_language(language) {
        return;
    }
    let out = try_run(Program::new(language, code)).await.unwrap();
    assert!(out.exit_code != 0 && out.status != Status::MemoryLimit, "{out:?}");
    assert_eq!((out.stage, &*out.stdout.text()), (Stage::Run, ""), "{}", out.stderr.text());

    let policy = Policy::default().limits(Limits::new().stack(256 << 20));
    let out = try_run_under(&policy, Program::new(language, code)).await.unwrap();
    assert_eq!((out.exit_code, &*out.stdout.text()), (0, "deep\n"), "{}", out.stderr.text());
}

#[tokio::test]
async fn cpp() {
    let code = "#include <cstdio>
        int down(int n) { volatile char frame[100] = {}; return n ? down(n - 1) + frame[0] : std::puts(\"deep\"); }
        int main() { down(500000); }";
    needs_more_stack("cpp", code).await;
}

#[tokio::test]
async fn java() {
    let code = "class Main {
        static int down(int n) { return n == 0 ? 0 : down(n - 1) + 1; }
        public static void main(String[] a) { down(2000000); System.out.println(\"deep\"); }
    }";
    needs_more_stack("java", code).await;
}

#[tokio::test]
#[ignore = "its toolchain is heavy"]
async fn kotlin() {
    let code = "fun down(n: Int): Int = if (n == 0) 0 else down(n - 1) + 1
        fun main() { down(2000000); println(\"deep\") }";
    needs_more_stack("kotlin", code).await;
}

#[tokio::test]
async fn node() {
    for language in ["javascript", "typescript"] {
        needs_more_stack(
            language,
            "const down = (n) => n && down(n - 1) + 1; down(1e6); console.log('deep');",
        )
        .await;
    }
}

/// From Python 3.11, a plain call of a Python function takes none of the stack. One through `lru_cache` does.
#[tokio::test]
async fn python() {
    let code = "import functools, sys
sys.setrecursionlimit(10**6)
down = functools.lru_cache(None)(lambda n: n and down(n - 1) + 1)
down(200_000)
print('deep')";
    needs_more_stack("python", code).await;
}

#[tokio::test]
async fn ruby() {
    needs_more_stack("ruby", "def down(n) n.zero? ? 0 : down(n - 1) + 1 end\ndown(500_000)\nputs 'deep'")
        .await;
}

#[tokio::test]
async fn csharp() {
    let code =
        "int Down(int n) => n == 0 ? 0 : Down(n - 1) + 1;\nDown(1000000);\nConsole.WriteLine(\"deep\");";
    needs_more_stack("csharp", code).await;
}

#[tokio::test]
#[ignore = "its toolchain is heavy"]
async fn haskell_keeps_its_stack_in_the_heap() {
    if has_language("haskell") {
        let code = "down :: Int -> Int\ndown 0 = 0\ndown n = down (n - 1) + 1\nmain = print (down 10000000)";
        assert_eq!(printed(Program::new("haskell", code)).await, "10000000\n");
    }
}
