//! The caller's file calls, saves and connections, which race with the programs or follow them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use stockade::{BackgroundProcess, ErrorCode, Policy, Result, Sandbox, Snapshots, Stockade};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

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
    /// How many reached a server in the sandbox.
    pub connections: usize,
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
            "describe" => sandbox.describe(path, 3).await.map(|entries| format!("{entries:?}").into()),
            "watch" => watch(sandbox, path).await,
            "rename" => sandbox.rename(path, "x/y").await.map(nothing),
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
            "changes" => review(caller, false).await,
            "apply" => review(caller, true).await,
            "fork" => sandbox.fork().await.map(drop).map(nothing),
            "archive" => copy_as_archive(sandbox, path).await,
            "connect" => self.connect(sandbox, path.parse().unwrap()).await,
            _ => panic!("{verb:?} is no file call"),
        };
        self.results.push(result);
    }

    /// Sends some bytes to a port, and takes what comes back soon.
    async fn connect(&mut self, sandbox: &Sandbox, port: u16) -> Result<Vec<u8>> {
        let mut stream = TcpStream::from_std(sandbox.connect(port).await?).unwrap();
        self.connections += 1;
        let mut answer = Vec::new();
        let exchange = async {
            stream.write_all(&[b'.'; 10_000]).await?;
            stream.take(1 << 20).read_to_end(&mut answer).await
        };
        let _ = tokio::time::timeout(Duration::from_millis(100), exchange).await;
        Ok(answer)
    }

    /// Kills a background process, and takes its output.
    pub async fn stop(&mut self, process: &BackgroundProcess) {
        process.signal(libc::SIGKILL).unwrap();
        let out = process.stop().await;
        self.results.push(out.map(|out| [out.stdout.bytes(), out.stderr.bytes()].concat()));
    }

    async fn save(&mut self, caller: &Caller<'_>, folder: &Path) -> Result<Vec<u8>> {
        let snapshots = Snapshots::open(folder).unwrap();
        let id = snapshots.save(caller.sandbox).await?.id;
        self.resumes.push(snapshots.resume(caller.stockade, caller.policy, &id).await.map(drop));
        Ok(zstd::decode_all(fs::File::open(snapshots.path(&id)?).unwrap()).unwrap())
    }
}

/// Returns the diff. Only a case that reviews its own writable folder applies it.
async fn review(caller: &Caller<'_>, applies: bool) -> Result<Vec<u8>> {
    let Some(id) = caller.sandbox.changes().await?.id else { return Ok(Vec::new()) };
    let store = caller.stockade.change_store();
    let diff = store.diff(&id, &[]).await?;
    assert!(!diff.contains(|it: char| it.is_control() && !matches!(it, '\n' | '\t')), "{diff:?}");
    if applies {
        store.apply(&id, &[]).await?;
    }
    Ok(diff.into())
}

/// Takes the changes that come soon.
async fn watch(sandbox: &Sandbox, path: &str) -> Result<Vec<u8>> {
    let (mut watch, mut seen) = (sandbox.watch(path, true).await?, Vec::new());
    tokio::time::sleep(Duration::from_millis(20)).await;
    while let Some(event) = watch.next_waiting().await? {
        seen.push(event);
    }
    Ok(format!("{seen:?}").into())
}

async fn patch(sandbox: &Sandbox, text: String) -> Result<Vec<u8>> {
    sandbox.apply_patch(text).await.map(|changes| format!("{changes:?}").into())
}

/// Takes a folder out, and puts it back at `y`.
async fn copy_as_archive(sandbox: &Sandbox, path: &str) -> Result<Vec<u8>> {
    let (mut reader, mut archive) = (sandbox.read_archive(path).await?, Vec::new());
    while let Some(chunk) = reader.next_chunk().await? {
        archive.extend(chunk);
    }
    let put_back = async {
        let mut writer = sandbox.write_archive("y").await?;
        writer.write(&archive).await?;
        writer.finish().await
    };
    // Either way the bytes are searched for secrets.
    match put_back.await {
        Err(error) if error.code() == ErrorCode::Internal => Err(error),
        _ => Ok(archive),
    }
}
