//! Seeded edits to seeded trees, with `--rw` as the model. `STOCKADE_TEST_SEEDS=FIRST..END` chooses others.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use stockade::{ChangeKind, Changes, Command, Limits, Policy};

use crate::tree::{self, Tree};
use crate::{Scene, changes_of, id};

fn seeds() -> Range<u64> {
    let Ok(chosen) = std::env::var("STOCKADE_TEST_SEEDS") else { return 0..12 };
    let (first, end) = chosen.split_once("..").expect("STOCKADE_TEST_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Each step is the arguments of `edits.py`. Only the last one prints.
fn edits(seed: u64, steps: &[(&str, &str)]) -> Command {
    let line = |(mode, folder): &(&str, &str)| format!(r#"python3 -Sc "$0" {mode} {seed} {folder}"#);
    let script = Vec::from_iter(steps.iter().map(line)).join(" > /dev/null\n");
    Command::new("/bin/sh").args(["-ec", &script, include_str!("edits.py")])
}

#[tokio::test]
async fn review_and_apply_gives_the_tree_that_rw_gives_and_discard_changes_nothing() {
    let mut count = 0;
    for seed in seeds() {
        let Some(scene) = Scene::new("mkdir ../model").await else { return println!("it fails closed here") };
        count += check(&scene, seed).await;
    }
    println!("seeds {:?} made {count} changes", seeds());
    assert!(count > seeds().count());
}

async fn check(scene: &Scene, seed: u64) -> usize {
    let (project, model) = (scene.path(""), scene.path("../model"));
    let patient = Limits::new().timeout(crate::support::WAIT_TIMEOUT);
    let direct = Policy::default().limits(patient).write_at(&project, "/project").write_at(&model, "/model");
    let steps = [("build", "/project"), ("build", "/model"), ("edit", "/model")];
    let modelled = scene.stockade.run(&direct, edits(seed, &steps)).await.unwrap();
    assert!(modelled.success(), "seed {seed}: {modelled:#?}");
    let (log, before, untouched) = (modelled.stdout.text(), tree::contents(&project), tree::exact(&project));
    let assert_same = |a: &Tree, b: &Tree, what: &str| {
        let differences = tree::differences(a, b);
        assert!(differences.is_empty(), "seed {seed}: {what}: {differences:#?}\n{log}");
    };
    let review = async || {
        let out =
            scene.stockade.run(&scene.policy().limits(patient), edits(seed, &[("edit", "/workspace")])).await;
        let out = out.unwrap();
        assert_eq!(out.stdout.text(), log, "seed {seed}: {out:#?}");
        changes_of(out)
    };

    let (discarded, kept) = (review().await, review().await);
    assert_eq!(discarded.files, kept.files, "seed {seed}");
    if let Some(id) = &discarded.id {
        let diff = scene.store.diff(id, &[]).await.unwrap();
        assert!(!diff.contains(|it: char| it.is_control() && it != '\n' && it != '\t' || it == '\u{202e}'));
        scene.store.discard(id).await.unwrap();
    }
    assert_same(&untouched, &tree::exact(&project), "a review or a discard changed the folder");

    let expected = tree::contents(&model);
    // A later part could not link to a file in a folder that an earlier one has locked, and would copy it.
    let has_locked_folder = expected.values().any(|it| it.starts_with("40000 "));
    if kept.id.is_some() {
        apply_in_parts(scene, &kept, seed, if seed % 2 == 1 && !has_locked_folder { 2 } else { 0 }).await;
    }
    assert_same(&expected, &tree::contents(&project), "the trees differ");
    assert_same(&tree::with_hard_links(&model), &tree::with_hard_links(&project), "the hard links differ");
    check_list(&kept, &before, &expected, &model, &format!("seed {seed}\n{log}"));
    assert_eq!(scene.store.list().await.unwrap(), []);
    kept.files.len()
}

/// Up to `first` of the top folder's names are applied one by one, and then the rest.
async fn apply_in_parts(scene: &Scene, changes: &Changes, seed: u64, first: usize) {
    let mut tops = Vec::from_iter(changes.files.iter().filter_map(|file| file.path.iter().next()));
    tops.dedup();
    fastrand::Rng::with_seed(seed).shuffle(&mut tops);
    for top in tops.iter().skip(1).take(first) {
        let applied = scene.store.apply(id(changes), &[top.as_ref()]).await.unwrap();
        let beneath = changes.files.iter().filter(|file| file.path.starts_with(top));
        assert!(applied.files.iter().eq(beneath), "seed {seed}");
    }
    scene.store.apply(id(changes), &[]).await.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
}

/// The list has each path that differs, but for a new or deleted folder that has such paths in it.
fn check_list(changes: &Changes, before: &Tree, after: &Tree, model: &Path, context: &str) {
    let differences = tree::differences(before, after);
    let has_inner = |path: &Path| differences.keys().any(|other| other.parent() == Some(path));
    let expected = BTreeMap::from_iter(differences.iter().filter_map(|(path, sides)| match sides {
        [Some(_), Some(_)] => Some((*path, ChangeKind::Modified)),
        _ if has_inner(path) => None,
        [None, _] => Some((*path, ChangeKind::Created)),
        [_, None] => Some((*path, ChangeKind::Deleted)),
    }));
    // A file with the content that it had is listed too, if it has become a name of another.
    let is_relinked = |path: &Path| {
        !differences.contains_key(path)
            && fs::metadata(model.join(path)).is_ok_and(|it| it.is_file() && it.nlink() > 1)
    };
    let files = changes.files.iter().filter(|file| !is_relinked(&file.path));
    assert_eq!(BTreeMap::from_iter(files.map(|file| (&*file.path, file.kind))), expected, "{context}");
}
