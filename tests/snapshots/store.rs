//! Listing, deleting, ids, and archives that were harmed on the disk.

use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::time::SystemTime;

use crate::support::cgroup::OfLauncher;
use crate::*;

#[tokio::test]
async fn snapshots_are_private_listed_in_order_and_deleted() {
    let rig = Rig::new().await;
    let folder = rig.folder.path().join("new/store");
    let (snapshots, sandbox, start) =
        (Snapshots::open(&folder).unwrap(), rig.sandbox().await, SystemTime::now());
    let mut saved = Vec::new();
    for _ in 0..4 {
        saved.push(snapshots.save(&sandbox).await.unwrap());
    }
    fs::write(folder.join("notes.tar.zst"), "not ours").unwrap();
    assert_eq!(Snapshots::open(&folder).unwrap().list().unwrap(), saved);

    let first = saved.remove(0);
    let file = fs::metadata(snapshots.path(&first.id).unwrap()).unwrap();
    assert_eq!((file.len(), file.mode() & 0o777), (first.size, 0o600));
    assert_eq!(fs::metadata(&folder).unwrap().mode() & 0o777, 0o700);
    assert!((start..SystemTime::now()).contains(&first.created));

    snapshots.delete(&first.id).unwrap();
    assert_eq!(snapshots.list().unwrap(), saved);
    assert_fails(snapshots.delete(&first.id), NotFound, "not found");
    assert_fails(snapshots.resume(&rig.stockade, &policy(), &first.id).await, NotFound, &first.id);

    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    assert_fails(Snapshots::open(&folder), PermissionDenied, "every user");
}

#[tokio::test]
async fn an_id_names_nothing_outside_the_store() {
    let rig = Rig::new().await;
    let id = rig.save(&rig.sandbox().await).await;
    let outside = rig.snapshots.path(&id).unwrap();
    let inner = Snapshots::open(rig.folder.path().join("inner")).unwrap();
    let absolute = format!("{}/{id}", rig.folder.path().display());
    for id in [&id, &format!("../{id}"), &absolute, "", "..", "\0", &"a".repeat(1 << 20)] {
        assert_fails(inner.resume(&rig.stockade, &policy(), id).await, NotFound, "not found");
        assert_fails(inner.delete(id), NotFound, "not found");
        assert_fails(inner.path(id), NotFound, "not found");
    }
    symlink(&outside, rig.folder.path().join(format!("inner/{id}.tar.zst"))).unwrap();
    on_host(rig.folder.path(), "mkfifo inner/$1.tar.zst", &[ID]);
    assert_fails(inner.resume(&rig.stockade, &policy(), &id).await, PermissionDenied, "link");
    assert_fails(inner.resume(&rig.stockade, &policy(), ID).await, InvalidRequest, "FIFO");
    assert_eq!(inner.list().unwrap(), []);
    assert!(outside.exists());
}

#[tokio::test]
async fn a_harmed_archive_is_refused_and_leaves_no_sandbox() {
    let rig = Rig::new().await;
    let cgroups = OfLauncher::new(support::process::launcher());
    let good = &include_bytes!("version-1.tar.zst")[..];
    let changed = |place: usize, bits: u8| {
        let mut bytes = good.to_vec();
        bytes[place] ^= bits;
        bytes
    };
    let end = good.len();
    let cases = [
        (Vec::new(), InvalidRequest, "truncated"),
        (good[..end / 2].into(), InvalidRequest, "truncated"),
        (good[..end - 52].into(), InvalidRequest, "truncated"),
        (good[..end - 1].into(), InvalidRequest, "truncated"),
        ([good, b"more"].concat(), InvalidRequest, "not a Stockade snapshot"),
        (good[1..].into(), InvalidRequest, "checksum"),
        (changed(end / 2, 1), InvalidRequest, "checksum"),
        (changed(end - 20, 1), InvalidRequest, "checksum"),
        (changed(end - 52, 1), InvalidRequest, "damaged"),
        (changed(end - 12, 1), InvalidRequest, "damaged"),
        (changed(end - 12, 3), InvalidRequest, "list of contents"),
        (changed(end - 12, 2), InvalidRequest, "list of contents"),
        (changed(end - 12, 5), InvalidRequest, "version 4"),
        ([&vec![0; 8 << 20], good].concat(), TooLarge, "limits.disk"),
    ];
    for (archive, code, says) in cases {
        assert_fails(rig.resume_bytes(&policy_with_4_mib(), &archive).await, code, says);
        assert_eq!(cgroups.count(), 0);
    }
    assert_eq!(rig.snapshots.list().unwrap().len(), 1);
}

#[test]
fn opening_a_store_removes_only_its_own_drafts() {
    let folder = tempdir().unwrap();
    for name in [".draft-essay", &format!(".draft-{ID}")] {
        fs::write(folder.path().join(name), "half").unwrap();
    }
    Snapshots::open(&folder).unwrap();
    assert_eq!(names_in(&folder), [".draft-essay"]);
}
