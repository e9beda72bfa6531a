//! Ordinary programs that sandboxes commonly break, under the default policy.
//!
//! Each folder of `tests/workloads/` must exit 0 and print its `expected.txt`, given its `stdin.txt`.

mod support;

use std::fs;
use std::path::Path;
use std::time::Duration;

use stockade::{Limits, Policy, Pool, Program, Stage};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads");

/// The default, with more time in the emulated guest, where a compiler takes minutes.
fn policy() -> Policy {
    if std::env::var_os("STOCKADE_EMULATED").is_none() {
        return Policy::default();
    }
    let limits = Limits::new().timeout(Duration::from_secs(600));
    Policy::default().limits(limits).stage_limits(Stage::Compile, limits)
}

async fn passes(name: &str) {
    let (language, topic) = name.split_once('_').unwrap();
    if !support::has_language(language) || (topic == "make" && !support::has_program("make")) {
        return;
    }
    let folder = Path::new(FOLDER).join(name.replace('_', "-"));
    let program =
        Program::load(&folder).unwrap().stdin(fs::read(folder.join("stdin.txt")).unwrap_or_default());
    let (policy, stockade) = (policy(), support::builder().pool(Pool::new()).build().await.unwrap());
    // Cold, and then from the pool.
    for hits in 0..2 {
        let out = stockade.run(&policy, program.clone()).await.unwrap();
        assert_eq!(
            (out.exit_code, stockade.pool_stats().hits),
            (0, hits),
            "{}
{out:?}",
            out.stderr.text()
        );
        assert_eq!(out.stdout.text(), fs::read_to_string(folder.join("expected.txt")).unwrap());
        stockade.prepare(&policy, program.clone()).await.unwrap();
    }
}

macro_rules! workloads {
    ($($name:ident)*) => {
        $(
            #[tokio::test]
            async fn $name() {
                passes(stringify!($name)).await;
            }
        )*

        #[test]
        fn every_folder_has_a_test() {
            for folder in fs::read_dir(FOLDER).unwrap() {
                let name = folder.unwrap().file_name().into_string().unwrap().replace('-', "_");
                assert!([$(stringify!($name)),*].contains(&name.as_str()), "add {name} to the list");
            }
        }
    };
}

workloads! {
    c_abort c_pthreads
    cpp_async_filesystem
    cs_multi_file cs_top_level_stdin
    java_executor
    js_child_process js_fs_watch js_worker_threads
    py_asyncio_thread py_copy_tree py_dev_stdio py_file_locks py_loopback_http py_multiprocessing
    py_pty py_signals py_sqlite_wal py_subprocess py_system_info py_tempfile_rename py_user_identity
    py_utf8 py_zoneinfo
    rs_threads_process
    sh_git sh_heredoc_awk sh_make sh_process_substitution sh_sigpipe sh_tar
}
