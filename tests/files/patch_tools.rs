//! Patches that `git diff` and `diff` write between random trees must turn the one into the other.

use std::collections::BTreeMap;

use fastrand::Rng;
use stockade::Manifest;

use crate::*;

/// The lines, the ending of each, whether the last lacks it, and whether the file is executable.
#[derive(Clone)]
struct Text(Vec<&'static [u8]>, &'static [u8], bool, bool);

type Tree = BTreeMap<PathBuf, Text>;

/// Few, so that they repeat, and like a patch's own.
const LINES: [&[u8]; 14] = [
    b"",
    b" ",
    b"a",
    b"b",
    b"}",
    b"\tc",
    b"- ",
    b"-- a/x",
    b"++ b/x",
    b"@@ -1 +1 @@",
    b"\\ No newline",
    b"```",
    b"diff --git a/x b/x",
    b"\xff\xe9",
];
const STATE: &str = "find . -mindepth 1 -printf '%P %y %m\\n' | sort; find . -type f -exec cksum {} + | sort";

fn lines(rng: &mut Rng, most: usize) -> Vec<&'static [u8]> {
    (0..rng.usize(..=most)).map(|_| LINES[rng.usize(..LINES.len())]).collect()
}

fn name(rng: &mut Rng) -> PathBuf {
    let folder = rng.choice(["", "a", "b", "a/b", "x b/y", "d\u{e9}"]).unwrap();
    let stem = rng.choice(["f", "two words", "q\"\\", "tab\t", "line\n", " b", "\u{1f980}"]).unwrap();
    Path::new(folder).join(format!("{stem}{}{}", rng.u32(..), rng.choice(["", "", " "]).unwrap()))
}

fn text(rng: &mut Rng, is_git: bool) -> Text {
    // Plain diffs cannot show a mode, or an empty file.
    let content = [lines(rng, 60), if is_git && rng.bool() { vec![] } else { vec![b"z"] }].concat();
    Text(content, if rng.u8(..4) == 0 { b"\r\n" } else { b"\n" }, rng.u8(..4) == 0, is_git && rng.bool())
}

fn trees(rng: &mut Rng, is_git: bool) -> [Tree; 2] {
    let old: Tree = (0..25).map(|_| (name(rng), text(rng, is_git))).collect();
    let mut new: Tree = (0..4).map(|_| (name(rng), text(rng, is_git))).collect();
    for (path, text) in &old {
        let mut text = text.clone();
        for _ in 0..rng.usize(..5) {
            let start = rng.usize(..text.0.len().max(1));
            let end = (start + rng.usize(..3)).min(text.0.len().saturating_sub(is_git as usize ^ 1));
            text.0.splice(start..end, lines(rng, 3));
        }
        text.2 ^= rng.u8(..5) == 0;
        text.3 ^= is_git && rng.u8(..5) == 0;
        match rng.u8(..10) {
            0 => {}
            1 => drop(new.insert(name(rng), text)),
            2 => new.extend([(name(rng), text.clone()), (path.clone(), text)]),
            3 if is_git => drop(new.insert(path.join("inside"), text)),
            _ => drop(new.insert(path.clone(), text)),
        }
    }
    if rng.bool() { [old, new] } else { [new, old] }
}

fn add(manifest: Manifest, root: &str, tree: &Tree) -> Manifest {
    tree.iter().fold(manifest, |manifest, (path, Text(lines, ending, is_unended, is_executable))| {
        let last: &[u8] = if *is_unended || lines.is_empty() { b"" } else { ending };
        let (path, content) = (Path::new(root).join(path), [&lines.join(*ending), last].concat());
        // The script below takes this mark off again.
        let manifest =
            if *is_executable { manifest.file(path.with_added_extension("exec"), "") } else { manifest };
        manifest.file(path, content)
    })
}

async fn check(seed: u64, is_git: bool, diff: &str) {
    let (sandbox, [old, new]) = (sandbox().await, trees(&mut Rng::with_seed(seed), is_git));
    sandbox.seed(&add(add(Manifest::new(), "/tmp/old", &old), "/tmp/new", &new)).await.unwrap();
    let modes =
        r#"find /tmp -name '*.exec' -exec sh -c 'for f; do chmod +x "${f%.exec}"; rm "$f"; done' - {} +"#;
    sh(&sandbox, &format!("{modes}; cp -a /tmp/old/. .; cd /tmp; ({diff}) > patch || [ $? = 1 ]")).await;
    let patch = sandbox.read_file("/tmp/patch").await.unwrap();
    let case = format!("seed {seed}, {diff}:\n{}", String::from_utf8_lossy(&patch));
    assert!(sandbox.apply_patch(&patch).await.expect(&case).len() > 10, "{case}");
    assert_eq!(sh(&sandbox, STATE).await, sh(&sandbox, &format!("cd /tmp/new; {STATE}")).await, "{case}");
}

#[tokio::test]
async fn what_git_diff_writes_applies() {
    let commit =
        "export GIT_DIR=/tmp/git; git init -q --bare; git --work-tree=old add -A; tree=$(git write-tree)
        rm git/index; git --work-tree=new add -A";
    let options = ["-M", "-C", "--no-renames -U1", "-M --no-prefix", "-M -U0", "-C -U8 --stat -p"];
    for (seed, options) in (0..24).zip(options.iter().cycle()) {
        check(seed, true, &format!("{commit}; git diff --cached --text {options} $tree")).await;
    }
}

#[tokio::test]
async fn what_diff_writes_applies() {
    let commands =
        ["diff -aruN old new", "diff -arN -U0 old new", "ln -s old a; ln -s new b; diff -aruN a/ b/"];
    for (seed, diff) in (100..118).zip(commands.iter().cycle()) {
        check(seed, false, diff).await;
    }
}
