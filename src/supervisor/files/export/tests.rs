//! Streams that no honest worker sends, so no test with a real sandbox can show them.

use tempfile::TempDir;

use super::*;
use crate::wire::files::frame;

fn file(path: impl AsRef<Path>, size: u64, content: &[u8]) -> Vec<u8> {
    let entry = StreamEntry { path: path.as_ref().into(), kind: EntryKind::File { size, executable: false } };
    [&frame(Some(&entry)).unwrap(), content].concat()
}

/// Exports to `out` in `home`, with a limit of 10 bytes. Gives the error and the names in `out`.
fn refusal(home: &TempDir, stream: &[u8]) -> (String, Vec<String>) {
    let out = home.path().join("out");
    let error = Error::from(receive(&mut &*stream, &out, 10, &WritableMounts::default()).unwrap_err());
    assert_eq!(home.path().read_dir().unwrap().count(), 1, "something was written beside the destination");
    let names = out.read_dir().unwrap().map(|entry| entry.unwrap().file_name().display().to_string());
    (error.to_string(), names.collect())
}

#[test]
fn names_that_are_not_plain_are_refused() {
    let home = TempDir::new().unwrap();
    let (absolute, deep) = (home.path().join("x"), "d/".repeat(200) + "x");
    for name in ["../x", "a/../../x", absolute.to_str().unwrap(), "", ".", "a\0", &deep] {
        let (error, names) = refusal(&home, &file(name, 1, b"x"));
        assert!(error.contains("a name that is not allowed") && names.is_empty(), "{name:?}: {error}");
    }
}

#[test]
fn only_files_are_taken() {
    for kind in [EntryKind::Link("target".into()), EntryKind::Folder] {
        let stream = frame(Some(&StreamEntry { path: "name".into(), kind })).unwrap();
        let (error, names) = refusal(&TempDir::new().unwrap(), &stream);
        assert!(error.contains("not a file") && names.is_empty(), "{error}");
    }
}

#[test]
fn the_host_keeps_its_own_count_of_bytes() {
    for size in [5, u64::MAX] {
        let stream = [file("a", 6, b"123456"), file("b", size, b"12345")].concat();
        let (error, names) = refusal(&TempDir::new().unwrap(), &stream);
        assert!(error.contains("disk limit"), "{error}");
        assert_eq!(names, ["a"]);
    }
}

#[test]
fn a_stream_cut_anywhere_is_an_error_and_leaves_no_part_of_a_file() {
    let stream = file("a", 6, b"123456");
    for length in 0..stream.len() {
        assert_eq!(refusal(&TempDir::new().unwrap(), &stream[..length]).1, [""; 0]);
    }
    assert_eq!(refusal(&TempDir::new().unwrap(), &stream).1, ["a"]);
}
