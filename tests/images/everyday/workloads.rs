//! The ordinary programs of `tests/workloads/`, inside Debian.

use std::fs;

use stockade::{Pool, Program};

use super::*;
use crate::images;

/// Runs each program that `is_wanted` in both modes: cold, and if `rounds` is 2, from the pool too.
async fn all_pass(image: String, rounds: usize, is_wanted: impl Fn(&str) -> bool) -> usize {
    let stockade = if rounds > 1 { builder().pool(Pool::new()) } else { builder() }.build().await.unwrap();
    let folders = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads")).unwrap();
    let (mut count, mut failures) = (0, String::new());
    for folder in folders.map(Result::unwrap).filter(|folder| is_wanted(folder.file_name().to_str().unwrap()))
    {
        let (name, folder) = (folder.file_name(), folder.path());
        let program =
            Program::load(&folder).unwrap().stdin(fs::read(folder.join("stdin.txt")).unwrap_or_default());
        let expected = fs::read(folder.join("expected.txt")).unwrap();
        let failures_under = async |policy: Policy| {
            let mut failures = String::new();
            for round in 0..rounds {
                if round > 0 {
                    stockade.prepare(&policy, program.clone()).await.unwrap();
                }
                match stockade.run(&policy, program.clone()).await {
                    Ok(out) if out.success() && out.stdout.bytes() == expected => {}
                    out => {
                        failures +=
                            &format!("{name:?}, root: {}, round {round}: {out:?}\n", policy.allows_root())
                    }
                }
            }
            failures
        };
        let [default, root] = both_modes(Policy::default().image(&image));
        let (default, root) = tokio::join!(failures_under(default), failures_under(root));
        (count, failures) = (count + 1, failures + &default + &root);
    }
    assert!(failures.is_empty(), "{failures}");
    assert!(stockade.pool_stats().hits >= ((rounds - 1) * 2 * count) as u64);
    count
}

#[tokio::test]
async fn those_in_python_and_bash_pass() {
    let Some(image) = images::debian("python") else { return };
    let is_wanted = |name: &str| name.starts_with("py-") || name.starts_with("sh-") && name != "sh-make";
    assert!(all_pass(image, 1, is_wanted).await >= 20);
}

#[tokio::test]
#[ignore = "it needs the image with every toolchain"]
async fn with_tools_all_pass() {
    let Some(image) = images::debian("tools") else { return };
    assert!(all_pass(image, 2, |_| true).await >= 31);
}
