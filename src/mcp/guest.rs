//! What the sandbox starts with, for the instructions and the tools' descriptions.

use stockade::{Language, Policy, Result, Sandbox};

/// Each is a program's path, and how a model calls it.
const SYSTEM_INSTALLERS: [(&str, &str); 4] =
    [("/usr/bin/apt-get", "apt-get"), ("/sbin/apk", "apk"), ("/usr/bin/dnf", "dnf"), ("/usr/bin/yum", "yum")];
const MAX_NAME: usize = 200;

pub(super) struct Guest {
    pub workspace: String,
    /// In an image.
    pub user: String,
    pub is_root: bool,
    pub languages: Vec<String>,
    pub image: Option<String>,
    /// The image's manager of system packages.
    pub installer: Option<&'static str>,
}

impl Guest {
    pub async fn of(sandbox: &Sandbox, policy: &Policy) -> Result<Self> {
        let mut installer = None;
        for (path, name) in SYSTEM_INSTALLERS.into_iter().filter(|_| policy.image_name().is_some()) {
            if installer.is_none() && sandbox.stat(path).await.is_ok() {
                installer = Some(name);
            }
        }
        Ok(Self {
            workspace: as_word(&sandbox.workspace().to_string_lossy()),
            user: as_word(sandbox.user().unwrap_or_default()),
            is_root: policy.allows_root() && sandbox.user() == Some("root"),
            languages: sandbox.languages().await?.into_iter().map(Language::name).map(Into::into).collect(),
            image: policy.image_name().map(as_word),
            installer,
        })
    }

    /// Whether it is an image that starts without this language.
    pub fn lacks(&self, language: &str) -> bool {
        self.image.is_some() && !self.languages.iter().any(|name| name == language)
    }
}

/// An image's author chose these names, and must not be able to pass one off as the server's own sentence.
fn as_word(name: &str) -> String {
    let name = &name[..name.floor_char_boundary(MAX_NAME)];
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:@".contains(c));
    if is_plain { name.into() } else { format!("{name:?}") }
}
