//! Applying layers to plain temporary folders.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

use super::apply;
use crate::fs::stream::TransferError;
use crate::wire::layer::{AppliedLayer, LayerRules};
use crate::{Error, ErrorCode, Result};

const RULES: LayerRules = LayerRules {
    max_bytes: 8 << 20,
    max_entries: 1000,
    keeps_owners: false,
    keeps_modes: false,
    keeps_set_id: false,
};

/// `folder/`, `file=content`, `link -> target`, `hard link => first`, `fifo|` or `device!`.
fn entry(text: &str, edit: impl Fn(&mut Header)) -> Vec<u8> {
    let kinds = [(" -> ", EntryType::Symlink), (" => ", EntryType::Link), ("=", EntryType::Regular)];
    let kinds = kinds.into_iter().chain([("|", EntryType::Fifo), ("!", EntryType::Char)]);
    let parsed = kinds.filter_map(|(sign, kind)| Some((text.split_once(sign)?, kind))).next();
    let ((name, rest), kind) = parsed.unwrap_or(((text, ""), EntryType::Directory));
    let (content, target) = if kind.is_file() { (rest, "") } else { ("", rest) };
    let (mut header, mut builder) = (Header::new_ustar(), Builder::new(Vec::new()));
    let fields = header.as_old_mut();
    for (field, key, value) in [(&mut fields.name, "path", name), (&mut fields.linkname, "linkpath", target)]
    {
        match field.get_mut(..value.len()) {
            Some(field) => field.copy_from_slice(value.as_bytes()),
            None => builder.append_pax_extensions([(key, value.as_bytes())]).unwrap(),
        }
    }
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_mtime(1000);
    header.set_size(content.len() as u64);
    edit(&mut header);
    header.set_cksum();
    builder.append(&header, content.as_bytes()).unwrap();
    builder.get_ref().clone()
}

/// Without the blocks that end an archive.
pub(crate) fn compact_layer(entries: &[&str]) -> Vec<u8> {
    entries.iter().flat_map(|text| entry(text, |_| ())).collect()
}

fn layer(entries: &[&str]) -> Vec<u8> {
    [compact_layer(entries), vec![0; 1024]].concat()
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A root, and beside it a canary.
struct Image(TempDir);

impl Image {
    fn of(layers: &[&[&str]]) -> Self {
        let image = Self(tempfile::tempdir().unwrap());
        fs::create_dir(image.path("")).unwrap();
        fs::write(image.canary(), "canary").unwrap();
        for entries in layers {
            image.apply(&layer(entries)).unwrap();
        }
        image
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("root").join(name)
    }

    fn canary(&self) -> PathBuf {
        self.0.path().join("canary")
    }

    fn stat(&self, name: &str) -> fs::Metadata {
        fs::symlink_metadata(self.path(name)).unwrap()
    }

    fn apply(&self, layer: &[u8]) -> Result<AppliedLayer> {
        self.apply_with(layer, &RULES)
    }

    fn apply_with(&self, layer: &[u8], rules: &LayerRules) -> Result<AppliedLayer> {
        let state =
            || fs::metadata(self.canary()).map(|it| (it.ctime(), it.ctime_nsec(), it.nlink())).unwrap();
        let before = state();
        let applied = apply(&File::open(self.path("")).unwrap(), layer, rules);
        assert_eq!((state(), fs::read_dir(&self.0).unwrap().count()), (before, 2));
        assert_eq!(fs::read(self.canary()).unwrap(), b"canary");
        applied.map_err(Error::from)
    }

    /// In the notation of `entry`.
    fn tree(&self) -> Vec<String> {
        fn list(folder: &Path, prefix: &str, all: &mut Vec<String>) {
            for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
                let (path, name) = (entry.path(), format!("{prefix}{}", entry.file_name().display()));
                let text = match entry.file_type().unwrap() {
                    kind if kind.is_file() => format!("{name}={}", fs::read_to_string(path).unwrap()),
                    kind if kind.is_symlink() => format!("{name} -> {}", path.read_link().unwrap().display()),
                    kind if kind.is_fifo() => format!("{name}|"),
                    _ => {
                        list(&path, &format!("{name}/"), all);
                        format!("{name}/")
                    }
                };
                all.push(text);
            }
        }
        let mut all = Vec::new();
        list(&self.path(""), "", &mut all);
        all.sort();
        all
    }
}

#[track_caller]
fn assert_fails(applied: Result<AppliedLayer>, code: ErrorCode, cause: &str) {
    let error = applied.unwrap_err();
    assert!(error.code() == code && error.cause().contains(cause) && error.origin().is_none(), "{error}");
    assert!(!error.to_string().contains("snapshot"), "{error}");
}

#[test]
fn a_folder_over_a_folder_keeps_its_content_and_all_else_is_replaced() {
    let lower =
        ["./", "a/kept=1", "b/gone/deep=1", "c=1", "d -> a", "e -> a/kept", "f=1", "g => f", "h=1", "i=1"];
    let upper =
        ["/a/", "./b=2", "c/", "d/", "e=2", "f=2", "h/implied=2", "i!", "j => i", "k|", "l/", "l -> a"];
    let expected =
        ["a/", "a/kept=1", "b=2", "c/", "d/", "e=2", "f=2", "g=1", "h/", "h/implied=2", "k|", "l -> a"];
    assert_eq!(Image::of(&[&lower, &upper]).tree(), expected);
}

#[test]
fn whiteouts_touch_only_lower_layers_wherever_they_come() {
    let lower =
        ["a/old=1", "a/sub/old=1", "b/old=1", "c=1", "d/e/f=1", "kept=1", "usr/bin/old=1", "bin -> usr/bin"];
    let own = ["a/sub/new=2", "b/new=2", "c=2", "bin/new=2"];
    let whiteouts =
        ["a/.wh..wh..opq=", ".wh.b=", ".wh.c=", ".wh.d=", "usr/bin/.wh..wh..opq=", "no/.wh.such="];
    let expected = [
        "a/",
        "a/sub/",
        "a/sub/new=2",
        "b/",
        "b/new=2",
        "bin -> usr/bin",
        "c=2",
        "kept=1",
        "usr/",
        "usr/bin/",
        "usr/bin/new=2",
    ];
    for seed in 0..20 {
        let mut upper = [&own[..], &whiteouts].concat();
        fastrand::Rng::with_seed(seed).shuffle(&mut upper);
        assert_eq!(Image::of(&[&lower, &upper]).tree(), expected, "{upper:?}");
    }
    assert_eq!(Image::of(&[&lower, &["new=2", ".wh..wh..opq=", ".wh..wh.plnk/1="]]).tree(), ["new=2"]);
}

#[test]
fn a_whiteout_follows_a_lower_link_and_not_one_that_replaced_its_folder() {
    let lower = ["a/x=1", "b/x=1", "b/y=1", "c -> b", "d -> b"];
    let upper = ["a -> b", "a/.wh.x=", "c/.wh.y=", "d/.wh..wh..opq=", "d/"];
    assert_eq!(Image::of(&[&lower, &upper]).tree(), ["a -> b", "b/", "b/x=1", "c -> b", "d/"]);
}

#[test]
fn the_deepest_tree_and_the_longest_name_can_be_made_and_removed() {
    let (deep, long) = (format!("{}f=", "d/".repeat(127)), "n".repeat(255));
    let image = Image::of(&[&[&deep, &format!("{long}=")], &[".wh.d=", &format!(".wh.{long}=")]]);
    assert_eq!(image.tree(), [""; 0]);
    assert_fails(image.apply(&layer(&[&format!("d/{deep}")])), ErrorCode::TooLarge, "names deep");
    let linked = [&format!("l -> {}", "d/".repeat(127)), "l/d/f="];
    assert_fails(image.apply(&layer(&linked)), ErrorCode::TooLarge, "names deep");
}

#[test]
fn links_in_a_layer_lead_nowhere_outside_the_root() {
    let image = Image::of(&[]);
    let outside = image.0.path().to_str().unwrap();
    image.apply(&layer(&["up -> ..", &format!("absolute -> {outside}"), "last -> ../canary"])).unwrap();
    for first in ["up/canary", "absolute/canary", &format!("{outside}/canary")] {
        assert_fails(
            image.apply(&layer(&[&format!("x => {first}")])),
            ErrorCode::InvalidRequest,
            "hard link",
        );
    }
    let entries = ["up/.wh.canary=", "up/canary=1", "absolute/canary=2", "same => last", "last=3"];
    image.apply(&layer(&entries)).unwrap();
    let read = |name| fs::read_to_string(image.path(name)).unwrap();
    assert_eq!([read("canary"), read(&format!(".{outside}/canary")), read("last")], ["1", "2", "3"]);
    assert!(image.stat("same").is_symlink());
}

#[test]
fn a_layer_with_a_bad_name_is_refused_with_the_cause() {
    let cases: [(&[&str], _); 9] = [
        (&["../canary=1"], "has \"..\" in it"),
        (&["a/../../.wh.canary="], "has \"..\" in it"),
        (&["x => ../canary"], "has \"..\" in it"),
        (&["a/", "a/.wh...="], "names nothing"),
        (&[".wh.="], "names nothing"),
        (&[".wh.a/b="], "inside a whiteout"),
        (&["a=", "a/b="], "a file is in the way"),
        (&["a/", "b => a"], "not a file"),
        (&["a -> b", "b -> a", "a/c="], "symbolic links"),
    ];
    for (entries, cause) in cases {
        assert_fails(Image::of(&[]).apply(&layer(entries)), ErrorCode::InvalidRequest, cause);
    }
}

#[test]
fn a_hard_link_may_name_a_lower_file_which_counts_once() {
    let image = Image::of(&[&[&format!("usr/bin/big={}", "x".repeat(40960)), "bin -> /usr/bin"]]);
    let applied = image.apply(&layer(&["a => bin/big", "b => /usr/bin/big", "b => b"])).unwrap();
    assert_eq!((image.stat("a").nlink(), applied.entries), (3, 3));
    assert_eq!(applied.bytes, 3 * 4096 + image.stat("a").blocks() * 512);
}

#[test]
fn modes_owners_and_times_follow_the_rules() {
    let is_root = rustix::process::geteuid().is_root();
    let with = |text, mode, id: u64| {
        entry(text, |header| {
            header.set_mode(mode);
            header.set_uid(id);
            header.set_gid(id + 1);
        })
    };
    let entries =
        [with("./", 0, 1), with("d/", 0o777, 1), with("d/", 0o3555, 7), with("d/f=x", 0o6111, 65535)];
    let layer = [&entries[..], &[with("d/l -> f", 0, 1 << 40), with("p|", 0o044, 9)]].concat().concat();
    let state = |rules: &LayerRules| {
        let image = Image::of(&[]);
        let root_mode = image.stat("").mode();
        image.apply_with(&layer, rules).unwrap();
        assert_eq!(image.stat("").mode(), root_mode);
        let all = ["d", "d/f", "d/l", "p"].map(|name| image.stat(name));
        assert!(all.iter().all(|found| found.mtime() == 1000));
        (all.each_ref().map(|it| it.mode() & 0o7777), all.each_ref().map(|it| (it.uid(), it.gid())))
    };
    let own = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    assert_eq!(state(&RULES), ([0o1755, 0o711, 0o777, 0o644], [own; 4]));
    assert_eq!(state(&LayerRules { keeps_set_id: true, ..RULES }).0, [0o3755, 0o6711, 0o777, 0o644]);
    if is_root {
        let owners = [(7, 8), (65535, 65534), (65534, 65534), (9, 10)];
        let rules = LayerRules { keeps_owners: true, keeps_set_id: true, ..RULES };
        assert_eq!(state(&rules), ([0o3555, 0o6111, 0o777, 0o044], owners));
    }
}

#[test]
fn each_format_of_gnu_tar_gives_the_same_files() {
    let source = tempfile::tempdir().unwrap();
    let long = format!("line\nbreak{}", "n".repeat(200));
    let file = File::create(source.path().join(&long)).unwrap();
    (1..40).for_each(|n| file.write_all_at(b"data", n << 16).unwrap());
    file.set_len(3 << 20).unwrap();
    file.set_modified(std::time::UNIX_EPOCH - std::time::Duration::from_secs(5)).unwrap();
    std::os::unix::fs::symlink(&long, source.path().join("link")).unwrap();
    for format in ["--format=gnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"] {
        let options = ["--format=pax", format, "--sparse", "-c", "."];
        let tar = Command::new("tar").args(options).current_dir(&source).output().unwrap();
        let image = Image::of(&[]);
        let applied = image.apply(&tar.stdout).unwrap();
        assert!(fs::read(image.path("link")).unwrap() == fs::read(source.path().join(&long)).unwrap());
        assert!(applied.bytes < 1 << 20 && image.stat(&long).blocks() < 2048, "{format}");
        assert_eq!(image.stat(&long).mtime(), -5);
    }
}

#[test]
fn each_compression_gives_the_digest_of_the_whole_uncompressed_stream() {
    let plain = [layer(&["a=1", "b=2"]), vec![0; 100_000]].concat();
    let (first, second) = plain.split_at(700);
    let zstd = |bytes| zstd::encode_all(bytes, 1).unwrap();
    let skippable = b"\x5a\x2a\x4d\x18\x02\0\0\0hi".to_vec();
    let framed = [skippable.clone(), zstd(first), skippable.clone(), zstd(second), skippable].concat();
    for bytes in [plain.clone(), gzip(&plain), [gzip(first), gzip(second)].concat(), zstd(&plain), framed] {
        let image = Image::of(&[]);
        let applied = image.apply(&bytes).unwrap();
        assert_eq!(applied.diff_id, format!("sha256:{}", hex::encode(Sha256::digest(&plain))));
        assert_eq!((applied.entries, applied.bytes), (2, 8192));
        assert_eq!(image.tree(), ["a=1", "b=2"]);
    }
    assert_fails(Image::of(&[]).apply(b"\xfd7zXZ\0\0\x04"), ErrorCode::InvalidRequest, "xz");
}

#[test]
fn a_truncated_layer_is_refused_unless_it_lacks_only_zeros() {
    let (image, plain) = (Image::of(&[]), layer(&["a=content"]));
    for length in [0, 519, 600, 1024, 1536, 1700] {
        assert_eq!(image.apply(&plain[..length]).unwrap().entries, u64::from(length > 0));
    }
    for length in [1, 511, 512, 518] {
        assert_fails(image.apply(&plain[..length]), ErrorCode::InvalidRequest, "it ends");
    }
    for whole in [gzip(&plain), zstd::encode_all(&plain[..], 1).unwrap()] {
        for length in 4..whole.len() {
            assert_fails(image.apply(&whole[..length]), ErrorCode::InvalidRequest, "it ends");
        }
    }
    let gap = [vec![0; 512], plain].concat();
    assert_fails(image.apply(&gap), ErrorCode::InvalidRequest, "malformed");
}

#[test]
fn a_stream_that_breaks_is_not_blamed_on_the_layer() {
    let (image, bytes) = (Image::of(&[]), gzip(&layer(&["a=1"])));
    let root = File::open(image.path("")).unwrap();
    // Reading a folder fails.
    let fault = apply(&root, bytes[..20].chain(&root), &RULES).unwrap_err();
    assert!(matches!(fault, TransferError::Stream(cause) if cause.kind() == io::ErrorKind::IsADirectory));
}

#[test]
fn a_bomb_is_stopped_at_the_limits() {
    let rules = LayerRules { max_bytes: 100_000, max_entries: 10, ..RULES };
    let claiming = |text, kind, size| {
        entry(text, |header| {
            header.set_entry_type(kind);
            header.set_size(size);
        })
    };
    let cases = [
        (claiming("a=", EntryType::Regular, u64::MAX), "100000 bytes"),
        (claiming(".wh.a=", EntryType::Regular, 1 << 20), "100000 bytes"),
        (gzip(&[layer(&["a=1"]), vec![0; 200_000]].concat()), "100000 bytes"),
        (b"\x50\x2a\x4d\x18\0\0\0\0".repeat(20_000), "100000 bytes"),
        (layer(&["device!"; 11]), "10 files"),
        (layer(&["1/2/3/4/5/6/7/8/9/10/11="]), "10 files"),
    ];
    for (bytes, cause) in cases {
        assert_fails(Image::of(&[]).apply_with(&bytes, &rules), ErrorCode::TooLarge, cause);
    }
    let image = Image::of(&[]);
    let huge_header = claiming("x=", EntryType::XHeader, 1 << 32);
    assert_fails(image.apply(&huge_header), ErrorCode::InvalidRequest, "extended header");
    // A frame that asks for a window of 1 GiB.
    assert_fails(image.apply(b"\x28\xb5\x2f\xfd\0\xa0\x01\0\0"), ErrorCode::InvalidRequest, "memory");
}
