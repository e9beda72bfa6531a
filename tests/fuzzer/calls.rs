//! The caller's file calls and saves, which race with the programs or follow them.

use std::fs;
use std::path::{Path, PathBuf};

use stockade::{Policy, Result, Sandbox, Snapshots, Stockade};

pub struct Caller<'a> {
    pub stockade: &'a Stockade,
    pub policy: &'a Policy,
    pub sandbox: &'a Sandbox,
    /// Each export and each save gets a folder beside this one.
    pub folder: &'a Path,
}

#[derive(Default)]
pub struct Calls {
    /// Whatever came out of the sandbox, for each call.
    pub results: Vec<Result<Vec<u8>>>,
    /// How many ended before the programs did.
    pub raced: usize,
    /// One for each snapshot that was acknowledged.
    pub resumes: Vec<Result<()>>,
}

impl Calls {
    /// `line` is `VERB [PATH]`.
    pub async fn make(&mut self, caller: &Caller<'_>, line: &str) {
        let (verb, path) = line.split_once(' ').unwrap_or((line, ""));
        let (sandbox, folder) =
            (caller.sandbox, caller.folder.with_extension(self.results.len().to_string()));
        let nothing = |()| Vec::new();
        let result = match verb {
            "read" => sandbox.read_file(path).await,
            "write" => sandbox.write_file(path, "written\n").await.map(nothing),
            "stat" => sandbox.stat(path).await.map(|found| format!("{found:?}").into()),
            "list" => sandbox.list_dir(path).await.map(|entries| format!("{entries:?}").into()),
            "mkdir" => sandbox.make_dir(path).await.map(nothing),
            "remove" => sandbox.remove(path).await.map(nothing),
            "remove_all" => sandbox.remove_all(path).await.map(nothing),
            "add" => patch(sandbox, format!("--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+added\n")).await,
            // The line is that of the victim file.
            "edit" => {
                patch(sandbox, format!("--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-untouched\n+edited\n"))
                    .await
            }
            "export" => {
                let read = |file: PathBuf| fs::read(folder.join(file)).unwrap_or_default();
                sandbox.export(&folder).await.map(|files| files.into_iter().flat_map(read).collect())
            }
            "save" => self.save(caller, &folder).await,
            _ => panic!("{verb:?} is no file call"),
        };
        self.results.push(result);
    }

    async fn save(&mut self, caller: &Caller<'_>, folder: &Path) -> Result<Vec<u8>> {
        let snapshots = Snapshots::open(folder).unwrap();
        let id = snapshots.save(caller.sandbox).await?.id;
        self.resumes.push(snapshots.resume(caller.stockade, caller.policy, &id).await.map(drop));
        Ok(zstd::decode_all(fs::File::open(snapshots.path(&id)?).unwrap()).unwrap())
    }
}

async fn patch(sandbox: &Sandbox, text: String) -> Result<Vec<u8>> {
    sandbox.apply_patch(text).await.map(|changes| format!("{changes:?}").into())
}
