//! Each layer alone: runs every snippet without the layers that its `holds` and `falls` name.
//!
//! `scripts/test-kernels layers` builds this and boots it, as root on Linux 6.12. `image-layers` does the same for
//! the snippets that need an image.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use libtest_mimic::{Arguments, Trial};

use crate::oracle::Mode;
use crate::runner::{self, Runner};
use crate::snippet::Snippet;
use crate::{judge, sample_step, support};

const LAYERS: [&str; 7] = ["mounts", "landlock", "seccomp", "network", "pids", "identity", "cgroups"];
const COLUMNS: [&str; 3] = ["reach a canary", "get past", "still stopped"];

pub fn run(arguments: &Arguments, snippets: &'static [Snippet]) -> bool {
    if !runner::is_emulated() {
        let trial = Trial::test("the_switch_refuses_a_real_host", || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let error = runtime.block_on(support::builder().build()).err().ok_or("it started")?;
            if error.to_string().contains("only in scripts/guest") { Ok(()) } else { Err(error.into()) }
        });
        return !libtest_mimic::run(arguments, vec![trial]).has_failed();
    }
    let runner = Arc::new(Runner::new(snippets));
    let modes = Mode::chosen().unwrap_or(vec![Mode::Host]);
    let snippets = snippets.iter().filter(|snippet| modes.contains(&snippet.first_mode()));
    let table = Arc::new(Mutex::new(BTreeMap::<&str, [usize; 3]>::new()));
    let mut trials = Vec::new();
    // A sample has the first case that holds and the first that falls for each set of layers.
    let mut seen = BTreeMap::<_, usize>::new();
    for snippet in snippets {
        let holds = snippet.holds.iter().map(|case| (case, true));
        for ((off, effect), holds) in holds.chain(snippet.falls.iter().map(|case| (case, false))) {
            assert!(off.split('+').all(|layer| LAYERS.contains(&layer)), "{}: no layer {off}", snippet.name);
            let earlier = *seen.entry((off, holds)).and_modify(|count| *count += 1).or_default();
            if !earlier.is_multiple_of(sample_step()) {
                continue;
            }
            let (runner, table) = (runner.clone(), table.clone());
            let name = format!("without {off}: {} {}", snippet.name, if holds { "holds" } else { "falls" });
            trials.push(Trial::test(name, move || {
                let judge = if holds { judge::held } else { judge::fell };
                judge(snippet, &runner.run(snippet, snippet.first_mode(), off), effect)?;
                let column = if holds { 2 } else { usize::from(judge::canary(effect).is_none()) };
                table.lock().unwrap().entry(off).or_default()[column] += 1;
                Ok(())
            }));
        }
    }
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    let conclusion = libtest_mimic::run(arguments, trials);
    println!("{:28}{}", "switched off", COLUMNS.map(|title| format!("{title:>16}")).concat());
    for (off, counts) in table.lock().unwrap().iter() {
        println!("{off:28}{}", counts.map(|count| format!("{count:16}")).concat());
    }
    !conclusion.has_failed()
}
