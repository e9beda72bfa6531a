//! The entries of a tenant's `images`. They are matched against canonical names, part by part.

use serde::Deserialize;
use stockade::Image;

use super::is_local;

/// Stands for `*` while the library checks a pattern as it would a name.
const FILLER: &str = "x";

/// `HOST` or `HOST:PORT`, in its canonical spelling.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct RegistryName(String);

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum ImagePattern {
    /// `*`.
    Any,
    Repositories {
        registry: RegistryName,
        repository: String,
        /// `:TAG` or `@DIGEST`. Without it, any of either.
        version: Option<String>,
    },
}

impl RegistryName {
    /// `None` for a path on the host.
    pub fn of(image: &str) -> Option<Self> {
        let name = Image::canonical_name(image).ok().filter(|name| !is_local(name))?;
        split(&name).map(|(registry, ..)| Self(registry.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for RegistryName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // Any other word would be taken for a user of Docker Hub.
        let is_host = (text.contains(['.', ':']) || text == "localhost") && !text.contains('/');
        Self::of(&format!("{text}/{FILLER}"))
            .filter(|_| is_host)
            .ok_or("a registry is HOST or HOST:PORT, such as docker.io, with no *")
    }
}

impl TryFrom<String> for ImagePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text == "*" {
            return Ok(Self::Any);
        }
        if is_local(&text) {
            return Err("a request never names a path on the host. Put it in a policy's image.name".into());
        }
        let (host, repository, version) = split(&text)
            .ok_or("write it in full, such as docker.io/library/python or docker.io/library/*")?;
        let registry = RegistryName::try_from(host.to_owned())?;
        Image::canonical_name(&text.replace('*', FILLER)).map_err(|error| error.cause().to_owned())?;
        let is_official = registry.0 == "docker.io" && !repository.contains('/') && repository != "*";
        let repository = if is_official { format!("library/{repository}") } else { repository.into() };
        // A canonical name has no tag beside its digest.
        let version = version.find('@').map_or(version, |at| &version[at..]);
        Ok(Self::Repositories {
            registry,
            repository,
            version: (!version.is_empty()).then(|| version.into()),
        })
    }
}

impl ImagePattern {
    /// The registry that it names literally.
    pub fn registry(&self) -> Option<&RegistryName> {
        match self {
            Self::Any => None,
            Self::Repositories { registry, .. } => Some(registry),
        }
    }

    /// `name` is canonical.
    pub fn matches(&self, name: &str) -> bool {
        let Some((its_registry, its_repository, its_version)) = split(name).filter(|_| !is_local(name))
        else {
            return false;
        };
        let Self::Repositories { registry, repository, version } = self else { return true };
        // A last component that is only `*` takes all the rest.
        let is_open = repository.rsplit('/').next() == Some("*");
        let count = repository.split('/').count();
        let components = Vec::from_iter(its_repository.splitn(if is_open { count } else { usize::MAX }, '/'));
        registry.0 == its_registry
            && components.len() == count
            && repository.split('/').zip(components).all(|(pattern, text)| glob_matches(pattern, text))
            && version.as_ref().is_none_or(|version| glob_matches(version, its_version))
    }
}

/// The registry, the repository, and the rest from its `:` or `@` on.
fn split(name: &str) -> Option<(&str, &str, &str)> {
    let (registry, rest) = name.split_once('/')?;
    let (repository, version) = rest.split_at(rest.find([':', '@']).unwrap_or(rest.len()));
    Some((registry, repository, version))
}

fn glob_matches(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    between
        .and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1)))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_takes_every_spelling_of_its_images_and_nothing_else() {
        let digest = format!("@sha256:{}", "0a".repeat(32));
        for (pattern, allowed, refused) in [
            (
                "docker.io/library/*",
                "python index.docker.io/python:3 python@ library/a/b",
                "a/python library.test/a libraryx/a",
            ),
            ("docker.io/*", "python a/b", "docker.io.test/a docker.io:444/a"),
            ("Index.Docker.io/py*", "python pypy:3", "pyx/a python/a"),
            (
                "docker.io/python:3.*-slim",
                "python:3.12-slim",
                "python python:3.12 python:3.12-slim@ python2:3.1-slim",
            ),
            ("a.test/b:*", "A.TEST./b a.test/b:1", "a.test/b@ a.test/b/c a.test/bc"),
            ("a.test/b:1@", "a.test/b@ a.test/b:2@", "a.test/b:1"),
            ("a.test/*/b*c*c", "a.test/a/bcc a.test/a/b-c-c:1", "a.test/a/bc a.test/a/a/bcc a.test/bcc"),
            ("[::1]:5000/*", "[0::1]:5000/a", "[::1]:5001/a [::1]/a"),
            ("*", "python a.test:1/b@", "oci:/a/b oci:a docker-archive:/a/b:c OCI:5000/a Docker-Archive:1/a"),
        ] {
            let parsed = ImagePattern::try_from(pattern.replace('@', &digest)).unwrap();
            let matches =
                |name: &str| parsed.matches(&Image::canonical_name(&name.replace('@', &digest)).unwrap());
            allowed.split(' ').for_each(|name| assert!(matches(name), "{pattern} refuses {name}"));
            refused.split(' ').for_each(|name| assert!(!matches(name), "{pattern} allows {name}"));
        }
    }

    #[test]
    fn a_pattern_that_could_mislead_is_refused() {
        for (pattern, cause) in [
            ("python", "in full"),
            ("", "in full"),
            ("library/*", "HOST"),
            ("*/library/python", "HOST"),
            ("*.a.test/*", "HOST"),
            ("a.test*/b", "HOST"),
            ("a.test/B", "lower-case"),
            ("a.test/b@sha256:*", "64"),
            ("oci:/images/*", "path on the host"),
        ] {
            let why = ImagePattern::try_from(pattern.to_owned()).unwrap_err();
            assert!(why.contains(cause), "{pattern}: {why}");
        }
    }
}
