//! File calls, saves and commands at once on one sandbox. Every answer must agree with some order of them.
//!
//! `STOCKADE_TEST_SEED` and `STOCKADE_TEST_OPERATIONS` choose another run, or a longer one.

mod generate;
mod model;

use std::collections::HashSet;
use std::io::Read;
use std::sync::atomic::{AtomicU64, Ordering};

use generate::Generator;
use model::{Answer, Content, FILES, FIXED, FOLDERS, Operation, Record, Section, State};
use stockade::Snapshots;

use crate::patches::{create, delete, edit};
use crate::streams::{drain, upload};
use crate::*;

#[tokio::test]
async fn every_answer_agrees_with_some_order_of_the_calls() {
    static CLOCK: AtomicU64 = AtomicU64::new(0);
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let (seed, count) = (setting("STOCKADE_TEST_SEED", 1), setting("STOCKADE_TEST_OPERATIONS", 600));
    let store = tempfile::tempdir().unwrap();
    let snapshots = Snapshots::open(&store).unwrap();
    let sandbox = sandbox_with(Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT))).await;
    sandbox.write_file(FIXED, "").await.unwrap();
    let (mut generator, mut states) = (Generator::new(seed), HashSet::from([State::default()]));
    let (mut done, mut refused) = (0, 0);
    while done < count {
        let mut tasks = tokio::task::JoinSet::new();
        for operation in generator.round() {
            let (sandbox, snapshots) = (sandbox.clone(), snapshots.clone());
            tasks.spawn(async move {
                let began = CLOCK.fetch_add(1, Ordering::SeqCst);
                let answer = perform(&sandbox, &snapshots, &operation).await;
                let answer = answer.unwrap_or_else(|error| Answer::Failed(error.code()));
                Record { operation, answer, began, ended: CLOCK.fetch_add(1, Ordering::SeqCst) }
            });
        }
        let round = tasks.join_all().await;
        let after = model::explain(&states, &round);
        let shown = || String::from_iter(round.iter().map(|record| format!("{record:?}\n")));
        assert!(!after.is_empty(), "seed {seed}, after {done}: no order gives\n{}from {states:?}", shown());
        states = after;
        done += round.len() as u64;
        refused += round.iter().filter(|record| matches!(record.answer, Answer::Failed(_))).count();
    }
    println!("seed {seed}: {done} operations, of which {refused} were rightly refused");
}

async fn perform(
    sandbox: &Sandbox,
    snapshots: &Snapshots,
    operation: &Operation,
) -> stockade::Result<Answer> {
    let bytes = |bytes: &[u8]| Ok(Answer::Bytes(Content::parse(bytes)));
    match *operation {
        Operation::Upload(file, content) => upload(sandbox, FILES[file], &content.bytes()).await?,
        Operation::Write(file, content) => sandbox.write_file(FILES[file], content.bytes()).await?,
        Operation::Download(file) => {
            let mut reader = sandbox.open_file(FILES[file]).await?;
            if reader.size() > 1000 {
                // The stream stays open while the calls that came after it run.
                sandbox.stat(FIXED).await?;
            }
            return bytes(&drain(&mut reader).await?);
        }
        Operation::Read(file) => return bytes(&sandbox.read_file(FILES[file]).await?),
        Operation::Remove(file) => sandbox.remove(FILES[file]).await?,
        Operation::Patch(ref sections) => {
            sandbox.apply_patch(String::from_iter(sections.iter().map(text))).await?;
        }
        Operation::MakeFolder(folder) => sandbox.make_dir(FOLDERS[folder]).await?,
        Operation::RemoveFolder(folder) => sandbox.remove(FOLDERS[folder]).await?,
        Operation::RemoveAll(folder) => sandbox.remove_all(FOLDERS[folder]).await?,
        Operation::List(folder) => {
            let entries = sandbox.list_dir(folder.map_or(".", |folder| FOLDERS[folder])).await?;
            return Ok(Answer::Names(entries.iter().map(|entry| entry.name.display().to_string()).collect()));
        }
        Operation::Save => return save(sandbox, snapshots).await,
        Operation::Cat(file) => return command(sandbox, "cat", &[FILES[file]]).await,
        Operation::Move(from, to) => return command(sandbox, "mv", &["-fT", FILES[from], FILES[to]]).await,
        Operation::Unlink(file) => return command(sandbox, "unlink", &[FILES[file]]).await,
    }
    Ok(Answer::Done)
}

fn text(section: &Section) -> String {
    match *section {
        Section::Create(file, content) => {
            let lines = String::from_utf8(content.bytes()).unwrap().trim_end().replace('\n', "\n+");
            format!("--- /dev/null\n+++ {}\n@@ -0,0 +1,2 @@\n+{lines}\n", FILES[file])
        }
        Section::Edit { file, old, new } => edit(FILES[file], &old.to_string(), &new.to_string()),
        Section::Delete(file) => delete(FILES[file]),
        Section::Impossible => {
            let paths = (0..50).map(|n| format!("y{n}")).chain([format!("{FIXED}/x")]);
            paths.map(|path| create(&path, "x")).collect()
        }
    }
}

async fn command(sandbox: &Sandbox, program: &str, args: &[&str]) -> stockade::Result<Answer> {
    let out = sandbox.exec(Command::new(program).args(args)).await?;
    Ok(match out.exit_code {
        0 if program == "cat" => Answer::Bytes(Content::parse(out.stdout.text().as_bytes())),
        0 => Answer::Done,
        1 => Answer::Failed(ErrorCode::NotFound),
        _ => panic!("{out:?}"),
    })
}

async fn save(sandbox: &Sandbox, snapshots: &Snapshots) -> stockade::Result<Answer> {
    let id = snapshots.save(sandbox).await?.id;
    let tar = zstd::decode_all(std::fs::File::open(snapshots.path(&id)?).unwrap()).unwrap();
    snapshots.delete(&id)?;
    let mut archive = tar::Archive::new(tar.as_slice());
    let members = archive.entries().unwrap().map(Result::unwrap).map(|mut member| {
        let mut bytes = Vec::new();
        member.read_to_end(&mut bytes).unwrap();
        (member.path().unwrap().display().to_string().trim_end_matches('/').into(), Content::parse(&bytes))
    });
    Ok(Answer::Tree(members.collect()))
}
