//! What a guest changed in its reviewed folders.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Serialize, Serializer};

use crate::wire::files::ChangeKind;

/// A set of changes to [reviewed](crate::Policy::review) folders. It serializes to the documented JSON form.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// Its name in the [`ChangeStore`](crate::ChangeStore), which always stands for the same changes. There is none if
    /// nothing was changed.
    pub id: Option<String>,
    /// The reviewed folders, on the host.
    pub folders: Vec<PathBuf>,
    /// When it was stored.
    pub stored: Option<SystemTime>,
    /// In the order of their paths. A folder that is created or deleted is listed only if nothing in it is.
    pub files: Vec<ChangedFile>,
}

/// One file, link or folder in a set of [`Changes`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChangedFile {
    /// The reviewed folder, on the host.
    pub folder: PathBuf,
    /// Relative to that folder. A guest chose it, so escape it before you print it.
    pub path: PathBuf,
    /// A rename is one path that is deleted, and one that is created.
    pub kind: ChangeKind,
    /// Why the host might later run or follow it.
    pub warning: Option<&'static str>,
    /// Why it cannot be applied, if that was known when it was stored.
    pub conflict: Option<&'static str>,
}

#[derive(Serialize)]
struct Form<'a> {
    id: Option<&'a str>,
    folders: Vec<Cow<'a, str>>,
    files: Vec<FileForm<'a>>,
}

#[derive(Serialize)]
struct FileForm<'a> {
    path: Cow<'a, str>,
    kind: ChangeKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    folder: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    conflict: Option<&'a str>,
}

impl Serialize for Changes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let files = self.files.iter().map(|file| FileForm {
            path: file.path.to_string_lossy(),
            kind: file.kind,
            folder: (self.folders.len() > 1).then(|| file.folder.to_string_lossy()),
            warning: file.warning,
            conflict: file.conflict,
        });
        let folders = self.folders.iter().map(|folder| Path::to_string_lossy(folder)).collect();
        Form { id: self.id.as_deref(), folders, files: files.collect() }.serialize(serializer)
    }
}
