//! The name of an image, in Docker's grammar or as skopeo names a local one. Pure.

use std::fmt;
use std::path::PathBuf;

use crate::error::excerpt;
use crate::policy::network::{Host, ParseError};
use crate::{Error, Result};

pub(super) const DOCKER_HUB: &str = "docker.io";
const MAX_REFERENCE: usize = 4096;
const MAX_REPOSITORY: usize = 255;
const MAX_TAG: usize = 128;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Reference {
    Registry(RegistryReference),
    /// `oci:DIR[:TAG]`, an OCI image layout.
    Layout {
        folder: PathBuf,
        tag: Option<String>,
    },
    /// `docker-archive:FILE[:TAG]`, as `docker save` writes it.
    Archive {
        file: PathBuf,
        tag: Option<String>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct RegistryReference {
    /// `HOST` or `HOST:PORT`, in its one spelling.
    pub registry: String,
    pub repository: String,
    pub tag_or_digest: String,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        Self::read(text).map_err(|why| {
            // What stands before an @ may be a password, unless a digest follows.
            let shown = text.rsplit_once('@').filter(|(_, rest)| !rest.starts_with("sha"));
            let shown = excerpt(shown.map_or(text, |(_, rest)| rest));
            Error::request(format!("\"{shown}\" is not the name of an image: {why}"))
        })
    }

    /// Whether it names a host path.
    pub fn is_local(&self) -> bool {
        !matches!(self, Self::Registry(_))
    }

    /// Whether it is in the registry `HOST` or `HOST:PORT`, in any spelling.
    pub fn is_at(&self, registry: &str) -> bool {
        matches!(self, Self::Registry(own) if canonical_registry(registry).is_ok_and(|host| host == own.registry))
    }

    /// The digest that it names, which may be an index's.
    pub fn digest(&self) -> Option<&str> {
        match self {
            Self::Registry(reference) => reference.digest(),
            _ => None,
        }
    }

    fn read(text: &str) -> Result<Self, ParseError> {
        if text.len() > MAX_REFERENCE || text.contains(char::is_control) {
            return Err("a name has at most 4096 bytes, and no control character");
        }
        match text.split_once(':') {
            Some(("oci", rest)) => path_and_tag(rest).map(|(folder, tag)| Self::Layout { folder, tag }),
            Some(("docker-archive", rest)) => {
                path_and_tag(rest).map(|(file, tag)| Self::Archive { file, tag })
            }
            Some(("oci-archive", _)) => Err("extract the archive, and write oci:DIR"),
            Some(("docker-daemon", _)) => Err("export it with `docker save`, and write docker-archive:FILE"),
            Some((_, rest)) if rest.starts_with("//") => Err("write it with no scheme, as in python:3.12"),
            _ if text.is_empty() => Err("it is empty"),
            _ if text.starts_with(['/', '.', '~']) => Err("for a path, write oci:DIR or docker-archive:FILE"),
            _ => RegistryReference::read(text).map(Self::Registry),
        }
    }
}

impl RegistryReference {
    pub fn digest(&self) -> Option<&str> {
        self.tag_or_digest.contains(':').then_some(&self.tag_or_digest)
    }

    fn read(text: &str) -> Result<Self, ParseError> {
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        if digest.is_some_and(|digest| !is_digest(digest)) {
            return Err("after an @ comes sha256: and 64 lower-case hex digits");
        }
        let (registry, path) = match name.split_once('/') {
            Some((first, path)) if first.contains(['.', ':']) || first == "localhost" => {
                (canonical_registry(first)?, path)
            }
            _ => (DOCKER_HUB.into(), name),
        };
        let (repository, tag) = path.split_once(':').unwrap_or((path, "latest"));
        let prefix = if registry == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        // The prefix counts, or the name's one spelling would be too long to read again.
        if prefix.len() + repository.len() > MAX_REPOSITORY || !repository.split('/').all(is_path_component) {
            return Err(
                "a repository has up to 255 lower-case letters and digits, with . _ - or / between them",
            );
        }
        if !is_tag(tag) {
            return Err("a tag has 1 to 128 letters, digits, . _ and -, and does not start with . or -");
        }
        // As in Docker, a tag beside a digest is only a comment.
        Ok(Self {
            registry,
            repository: format!("{prefix}{repository}"),
            tag_or_digest: digest.unwrap_or(tag).into(),
        })
    }
}

/// The one spelling of `HOST` or `HOST:PORT`.
pub(super) fn canonical_registry(text: &str) -> Result<String, ParseError> {
    Ok(match Host::with_port(text)? {
        (Host::Name(name), None) if ["index.docker.io", "registry-1.docker.io"].contains(&name.as_str()) => {
            DOCKER_HUB.into()
        }
        // Without its dot, it would be read again as a user of Docker Hub.
        (Host::Name(name), None) if !name.contains('.') && name != "localhost" => format!("{name}."),
        (host, None) => host.to_string(),
        (host, Some(port)) => format!("{host}:{port}"),
    })
}

pub(super) fn is_digest(text: &str) -> bool {
    let is_hex = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    text.strip_prefix("sha256:").is_some_and(|hex| hex.len() == 64 && hex.bytes().all(is_hex))
}

/// The path ends at the first colon, because a local image's tag may be a whole name such as `app:1`.
fn path_and_tag(text: &str) -> Result<(PathBuf, Option<String>), ParseError> {
    match text.split_once(':').map_or((text, None), |(path, tag)| (path, Some(tag))) {
        ("", _) => Err("its path is empty"),
        (_, Some("")) => Err("its tag is empty"),
        (path, tag) => Ok((path.into(), tag.map(Into::into))),
    }
}

fn is_path_component(text: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.split(is_alphanumeric).all(is_separator)
}

fn is_tag(text: &str) -> bool {
    (1..=MAX_TAG).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (transport, path, tag) = match self {
            Self::Registry(reference @ RegistryReference { registry, repository, tag_or_digest }) => {
                let separator = if reference.digest().is_some() { '@' } else { ':' };
                return write!(f, "{registry}/{repository}{separator}{tag_or_digest}");
            }
            Self::Layout { folder, tag } => ("oci", folder, tag),
            Self::Archive { file, tag } => ("docker-archive", file, tag),
        };
        write!(f, "{transport}:{}", path.display())?;
        tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_one_spelling() {
        let digest = format!("sha256:{}", "0a".repeat(32));
        for (text, canonical) in [
            ("python", "docker.io/library/python:latest"),
            ("python:3.12-slim", "docker.io/library/python:3.12-slim"),
            (&"a".repeat(247), &format!("docker.io/library/{}:latest", "a".repeat(247))),
            ("python:a..", "docker.io/library/python:a.."),
            ("index.docker.io/python", "docker.io/library/python:latest"),
            ("swebench/sweb.eval.x86_64.a__b--1:V_1", "docker.io/swebench/sweb.eval.x86_64.a__b--1:V_1"),
            ("Registry.TEST./a/b/c", "registry.test/a/b/c:latest"),
            ("registry./app", "registry./app:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("[::1]:5000/app:1", "[::1]:5000/app:1"),
            (&format!("a.test/app:1@{digest}"), &format!("a.test/app@{digest}")),
            ("oci:my images", "oci:my images"),
            ("docker-archive:/a.tar:app:1", "docker-archive:/a.tar:app:1"),
        ] {
            let reference = Reference::parse(text).unwrap();
            assert_eq!(reference.to_string(), canonical);
            assert_eq!(Reference::parse(canonical).unwrap(), reference);
            assert_eq!(reference.digest(), text.contains('@').then_some(digest.as_str()));
            assert_eq!(reference.is_local(), text.starts_with("oci:") || text.starts_with("docker-archive:"));
        }
    }

    #[test]
    fn a_bad_name_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "empty"),
            ("Python", "lower-case"),
            ("a.test/../b", "repository"),
            ("a.test/a?b", "repository"),
            ("a___b", "repository"),
            (&"a".repeat(248), "up to 255"),
            ("python:", "a tag"),
            ("python:..", "a tag"),
            ("python:a/b", "port"),
            ("a.test/python:1/../2", "a tag"),
            ("python@sha256:abc", "64 lower-case"),
            ("user:hunter2@a.test/app", "64 lower-case"),
            ("docker://python", "no scheme"),
            ("./image", "oci:DIR"),
            ("0x7f.1/app", "four decimal numbers"),
            ("oci:", "path is empty"),
            ("oci:a:", "tag is empty"),
            ("oci:a\0", "control"),
            (&"a".repeat(5000), "4096"),
        ] {
            let error = Reference::parse(text).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{text}: {error}");
        }
    }
}
