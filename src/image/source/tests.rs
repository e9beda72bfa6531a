//! Layouts and archives that are written here. tests/images has registries, and images that other tools made.

use std::fs;
use std::path::Path;
use std::sync::Mutex;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::blob::digest_of;
use super::manifest::{ARCHITECTURE, MANIFEST_TYPES};
use super::*;

const LAYER: &[u8] = b"a layer, which nothing here opens";

pub(super) fn access() -> RegistryAccess {
    let credentials = vec![("a.test".into(), "user".into(), "hunter2".into())];
    RegistryAccess {
        policy: Policy::default(),
        uses_docker_credentials: false,
        credentials,
        is_name_trusted: true,
    }
}

async fn open(reference: &str) -> Result<Source> {
    Source::open(&Reference::parse(reference)?, &access()).await
}

async fn layer(source: &Source, index: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.copy_layer(index, &mut bytes, &|_| ()).await?;
    Ok(bytes)
}

#[track_caller]
pub(super) fn assert_fails<T: fmt::Debug>(result: Result<T>, cause: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(cause) && !error.contains(char::is_control), "{cause:?} is not in {error:?}");
}

fn configuration(layers: usize) -> Value {
    let rootfs = json!({ "diff_ids": vec![digest_of(LAYER); layers] });
    json!({ "os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs })
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("blobs/sha256")).unwrap();
        Self(folder)
    }

    fn blob(&self, digest: &str) -> std::path::PathBuf {
        self.0.path().join("blobs").join(digest.replace(':', "/"))
    }

    fn add(&self, media_type: &str, bytes: impl AsRef<[u8]>) -> Value {
        let digest = digest_of(bytes.as_ref());
        fs::write(self.blob(&digest), &bytes).unwrap();
        json!({ "mediaType": media_type, "digest": digest, "size": bytes.as_ref().len() })
    }

    /// `change` gets the manifest and the configuration.
    fn image(&self, change: impl FnOnce(&mut Value, &mut Value)) -> Value {
        let mut manifest = json!({ "layers": [self.add("application/vnd.oci.image.layer.v1.tar", LAYER)] });
        let mut config = configuration(1);
        change(&mut manifest, &mut config);
        if manifest.get("config").is_none() {
            manifest["config"] = self.add("application/vnd.oci.image.config.v1+json", config.to_string());
        }
        self.add(MANIFEST_TYPES[1], manifest.to_string())
    }

    fn of_user(&self, user: &str, key: &str, value: Value) -> Value {
        let mut entry = self.image(|_, config| config["config"]["User"] = user.into());
        entry[key] = value;
        entry
    }

    fn index(&self, entries: &[Value]) -> Value {
        self.add(MANIFEST_TYPES[0], json!({ "manifests": entries }).to_string())
    }

    async fn open(&self, entries: &[Value], tag: &str) -> Result<Source> {
        let index = format!("\u{feff}{:#}", json!({ "manifests": entries })).replace('\n', "\r\n");
        fs::write(self.0.path().join("index.json"), index).unwrap();
        open(&format!("oci:{}{tag}", self.0.path().display())).await
    }
}

#[tokio::test]
async fn a_layout_gives_its_configuration_and_its_layers() {
    let (folder, big) = (Folder::new(), Vec::from_iter((0..=250).cycle().take(1_200_000)));
    let entry = folder.image(|manifest, config| {
        manifest["layers"][0] = folder.add("application/vnd.docker.image.rootfs.diff.tar.gzip", &big);
        config["config"] =
            json!({ "Env": ["A=b=c", "BARE", "=x"], "Cmd": ["sh"], "Entrypoint": null, "WorkingDir": "/a" });
    });
    let source = folder.open(std::slice::from_ref(&entry), "").await.unwrap();
    let (env, cmd) = (vec![("A".into(), "b=c".into())], vec!["sh".into()]);
    assert_eq!(source.config, ImageConfig { env, cmd, working_dir: "/a".into(), ..ImageConfig::default() });
    assert_eq!(
        (&source.digest, &source.layers[0].diff_id),
        (&entry["digest"].as_str().unwrap().into(), &digest_of(LAYER))
    );

    // A task of its own, which shows that the futures are `Send`.
    let copied = tokio::spawn(async move {
        let (mut bytes, counts) = (Vec::new(), Mutex::new(Vec::new()));
        source.copy_layer(0, &mut bytes, &|count| counts.lock().unwrap().push(count)).await.unwrap();
        let (mut closed, _) = tokio::io::duplex(1);
        let broken = source.copy_layer(0, &mut closed, &|_| ()).await;
        assert!(matches!(broken, Err(TransferError::Stream(_))), "{broken:?}");
        (bytes, counts.into_inner().unwrap())
    });
    let (bytes, counts) = copied.await.unwrap();
    assert!(
        bytes == big && counts.len() > 1 && counts.is_sorted() && counts.last() == Some(&1_200_000),
        "{counts:?}"
    );
    assert_fails(tokio::spawn(open("oci:/nonexistent")).await.unwrap(), "has index.json");

    let empty =
        folder.image(|manifest, config| (manifest["layers"], *config) = (Value::Null, configuration(0)));
    assert!(folder.open(&[empty], "").await.unwrap().layers.is_empty());
}

#[tokio::test]
async fn a_tag_chooses_among_the_images_of_a_layout() {
    let folder = Folder::new();
    let tagged =
        |tag| folder.of_user(tag, "annotations", json!({ "org.opencontainers.image.ref.name": tag }));
    let entries = ["one", "docker.io/library/app:2", "latest"].map(tagged);
    for (tag, user) in [
        (":one", "one"),
        (":app:2", "docker.io/library/app:2"),
        (":2", "docker.io/library/app:2"),
        ("", "latest"),
    ] {
        assert_eq!(folder.open(&entries, tag).await.unwrap().config.user, user);
    }
    assert_eq!(folder.open(&entries[..1], "").await.unwrap().config.user, "one");
    assert_fails(folder.open(&entries[..2], "").await, "several images");
    assert_fails(folder.open(&entries, ":three").await, "docker.io/library/app:2, latest, one");
}

#[tokio::test]
async fn an_index_leads_to_this_platforms_image() {
    let folder = Folder::new();
    let of = |user, os, architecture, variant| {
        folder.of_user(
            user,
            "platform",
            json!({ "os": os, "architecture": architecture, "variant": variant }),
        )
    };
    let others = [
        of("attestation", "unknown", "unknown", ""),
        folder.of_user("signature", "artifactType", "application/x.signature".into()),
        of("windows", "windows", ARCHITECTURE, ""),
        of("arm", "linux", "arm", "v7"),
        folder.image(|_, config| config["architecture"] = "s390x".into()),
    ];
    let nested =
        folder.index(&[of("newer", "linux", ARCHITECTURE, "v9"), of("baseline", "linux", ARCHITECTURE, "")]);
    let outer = folder.index(&[&others[..], &[nested]].concat());
    assert_eq!(folder.open(&[outer], "").await.unwrap().config.user, "baseline");
    assert_fails(
        folder.open(&others, "").await,
        &format!("only linux/arm/v7, linux/s390x, windows/{ARCHITECTURE}."),
    );

    let deep = (0..20).fold(folder.image(|_, _| ()), |inner, _| folder.index(&[inner.clone(), inner]));
    assert_fails(folder.open(&[deep], "").await, "first 16 manifests");
}

#[tokio::test]
async fn a_bad_manifest_or_configuration_is_refused_with_its_cause() {
    type Change = fn(&mut Value, &mut Value);
    let cases: [(Change, &str); 13] = [
        (|manifest, _| manifest["schemaVersion"] = 1.into(), "schema 1"),
        (|manifest, _| manifest["mediaType"] = "x/\x1b[2J".into(), "manifest of the type \"x/\\x1b[2J\""),
        (|manifest, _| manifest["manifests"] = json!([]), "either"),
        (
            |manifest, _| {
                manifest["layers"][0]["mediaType"] =
                    "application/vnd.oci.image.layer.v1.tar+gzip+encrypted".into()
            },
            "+encrypted",
        ),
        (
            |manifest, _| manifest["config"] = json!({ "mediaType": "x/helm", "digest": "", "size": 0 }),
            "x/helm",
        ),
        (|manifest, _| manifest["layers"][0]["digest"] = "sha256:../../index.json".into(), "64 lower-case"),
        (|manifest, _| manifest["layers"][0]["size"] = u64::MAX.into(), "1 TiB"),
        (|_, config| config["rootfs"]["diff_ids"][0] = "sha256:..".into(), "64 lower-case"),
        (|_, config| *config = configuration(2), "lists 2"),
        (
            |manifest, _| manifest["layers"] = vec![manifest["layers"][0].clone(); 128].into(),
            "the most is 127",
        ),
        (|_, config| config["config"]["Cmd"] = json!(["a\0"]), "NUL"),
        (|_, config| config["config"]["Env"] = json!([format!("A={}", "a".repeat(300_000))]), "256 KiB"),
        (|_, config| config["history"] = "a".repeat(4 << 20).into(), "configuration is over 4 MiB"),
    ];
    let folder = Folder::new();
    for (change, cause) in cases {
        assert_fails(folder.open(&[folder.image(change)], "").await, cause);
    }
}

#[tokio::test]
async fn a_blob_that_is_not_what_its_descriptor_says_is_never_copied_whole() {
    let folder = Folder::new();
    let entry = folder.image(|_, _| ());
    let source = folder.open(std::slice::from_ref(&entry), "").await.unwrap();
    let changed = [LAYER.to_ascii_uppercase(), LAYER[..5].to_vec(), LAYER.repeat(2)];
    for (bytes, cause) in changed.into_iter().zip(["should have the digest", "truncated, at 5", "longer"]) {
        fs::write(folder.blob(&digest_of(LAYER)), bytes).unwrap();
        let mut copied = Vec::new();
        assert_fails(source.copy_layer(0, &mut copied, &|_| ()).await.map_err(Error::from), cause);
        assert!(copied.len() < LAYER.len());
    }
    let manifest = folder.blob(&source.digest);
    fs::write(&manifest, fs::read(&manifest).unwrap().to_ascii_uppercase()).unwrap();
    assert_fails(folder.open(&[entry], "").await, "should have the digest");
}

#[tokio::test]
async fn a_layout_leads_to_no_other_file_and_a_fifo_does_not_block() {
    let (folder, outside) = (Folder::new(), tempfile::tempdir().unwrap());
    let source = folder.open(&[folder.image(|_, _| ())], "").await.unwrap();
    let (blob, moved) = (folder.blob(&digest_of(LAYER)), outside.path().join("moved"));
    fs::rename(&blob, &moved).unwrap();
    std::os::unix::fs::symlink(&moved, &blob).unwrap();
    assert_fails(layer(&source, 0).await, "a link is in the way");
    fs::remove_file(&blob).unwrap();
    nix::unistd::mkfifo(&blob, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_fails(layer(&source, 0).await, "a FIFO");
    assert_fails(open(&format!("docker-archive:{}", blob.display())).await, "a FIFO");
}

/// A member whose content starts with `->` is a symbolic link.
fn write_archive(path: &Path, members: &[(&str, &[u8])]) -> String {
    let mut archive = tar::Builder::new(fs::File::create(path).unwrap());
    for (name, content) in members {
        let mut header = tar::Header::new_gnu();
        if let Some(target) = content.strip_prefix(b"->") {
            header.set_entry_type(tar::EntryType::Symlink);
            header.set_size(0);
            archive.append_link(&mut header, name, str::from_utf8(target).unwrap()).unwrap();
        } else {
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, name, *content).unwrap();
        }
    }
    archive.finish().unwrap();
    format!("docker-archive:{}", path.display())
}

#[tokio::test]
async fn both_layouts_of_docker_save_are_read() {
    let (folder, config) = (tempfile::tempdir().unwrap(), configuration(2).to_string());
    let (digest, compressed) = (digest_of(config.as_bytes()), b"the layer, compressed".as_slice());
    let in_blobs = |bytes| format!("blobs/{}", digest_of(bytes).replace(':', "/"));
    let (old_config, new_config, new_layer) =
        (format!("{}.json", &digest[7..]), in_blobs(config.as_bytes()), in_blobs(compressed));
    let manifest = json!([
        { "Config": old_config, "RepoTags": ["app:old"], "Layers": ["a/layer.tar", "b/layer.tar"] },
        { "Config": new_config, "RepoTags": ["app:new"], "Layers": [new_layer, new_layer] },
        { "Config": old_config, "RepoTags": ["app:loop"], "Layers": ["a/layer.tar", "c/layer.tar"] },
    ])
    .to_string();
    let members = [
        ("a/layer.tar", LAYER),
        ("b/layer.tar", b"->../a/layer.tar"),
        ("c/layer.tar", b"->layer.tar"),
        (&old_config, config.as_bytes()),
        (&new_config, config.as_bytes()),
        (&new_layer, compressed),
        ("./manifest.json", manifest.as_bytes()),
    ];
    let reference = write_archive(&folder.path().join("a.tar"), &members);
    for (tag, bytes) in [("app:old", LAYER), ("docker.io/library/app:new", compressed)] {
        let source = open(&format!("{reference}:{tag}")).await.unwrap();
        assert_eq!((&source.digest, &source.layers[1].diff_id), (&digest, &digest_of(LAYER)));
        assert_eq!(layer(&source, 1).await.unwrap(), bytes);
    }
    assert_fails(open(&reference).await, "app:loop, app:new, app:old");
    assert_fails(open(&format!("{reference}:loop")).await, "lacks \"c/layer.tar\"");
}

#[tokio::test]
async fn a_bad_archive_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.tar");
    let reference = write_archive(&path, &[("index.json", &[b' '; 2000])]);
    assert_fails(open(&reference).await, "no manifest.json");
    let whole = fs::read(&path).unwrap();
    for (bytes, cause) in
        [(&whole[..1024], "truncated"), (b"\x1f\x8b\x08", "`gzip -d`"), (&[b'x'; 600], "as a tar")]
    {
        fs::write(&path, bytes).unwrap();
        assert_fails(open(&reference).await, cause);
    }
    let mut long_name = tar::Header::new_gnu();
    long_name.set_entry_type(tar::EntryType::GNULongName);
    long_name.set_size(64 << 20);
    long_name.set_cksum();
    fs::write(&path, long_name.as_bytes()).unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_len(65 << 20).unwrap();
    assert_fails(open(&reference).await, "headers are over 16 MiB");
}

#[test]
fn debug_output_has_no_credentials() {
    assert!(!format!("{:#?}", access()).contains("hunter2"));
}

#[cfg(not(feature = "registry"))]
#[tokio::test]
async fn without_the_registry_client_the_error_names_its_feature() {
    assert_fails(open("localhost/app").await, "the feature `registry`");
}
