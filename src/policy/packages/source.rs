//! Where packages come from: indexes, with their credentials kept apart, and local folders.

use std::fmt;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;

use crate::policy::Location;

const NOT_A_SOURCE: &str = "write an http or https URL, or a folder's absolute path";

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum PackageSource {
    Index(Index),
    Folder(PathBuf),
}

/// It displays without its credentials.
#[derive(Clone, PartialEq)]
pub(crate) struct Index {
    pub is_tls: bool,
    /// The host, with the port if one was given.
    pub authority: String,
    pub path: String,
    /// The value of an `Authorization` header.
    pub authorization: Option<String>,
}

impl PackageSource {
    /// A URL or a folder, which may be relative. The error never quotes `text`.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text.strip_prefix("file://") {
            Some(path) => Ok(Self::Folder(decoded(path).into())),
            None if text.contains("://") => Index::parse(text).map(Self::Index),
            // As a folder's name, its credentials would be shown.
            None if text.split('/').next().is_some_and(|first| first.contains('@')) => {
                Err("start a URL with https://, or a folder with ./")
            }
            None if text.is_empty() => Err(NOT_A_SOURCE),
            None => Ok(Self::Folder(text.into())),
        }
    }

    /// As [`Self::parse`], for a setting that is in no folder.
    pub fn parse_absolute(text: &str) -> Result<Self, &'static str> {
        match Self::parse(text)? {
            Self::Folder(folder) if folder.is_relative() => Err(NOT_A_SOURCE),
            source => Ok(source),
        }
    }

    /// With its folder made absolute.
    pub fn located(self, location: &dyn Location) -> Self {
        match self {
            Self::Folder(folder) => Self::Folder(location.absolute(&folder)),
            index => index,
        }
    }
}

impl Index {
    pub fn parse(url: &str) -> Result<Self, &'static str> {
        let (is_tls, rest) = match url.trim_start_matches("sparse+").split_once("://") {
            Some(("https", rest)) => (true, rest),
            Some(("http", rest)) => (false, rest),
            _ => return Err("an index's URL starts with https:// or http://"),
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (user, authority) = authority.rsplit_once('@').map_or((None, authority), |(a, b)| (Some(a), b));
        let is_plain =
            |text: &str, marks: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c));
        let port = port_of(authority).map(str::parse::<u16>);
        if url.len() > 8192
            || authority.is_empty()
            || port.is_some_and(|port| port.is_err())
            || !is_plain(authority, ".-_:[]")
            || !is_plain(path, "/.-_~%+@:=,")
        {
            return Err("an index's URL has a host, a plain path, no query and at most 8192 bytes. \
                        Percent-encode its other characters");
        }
        // What looks like a host there follows a password that had a slash in it.
        let mut parts = path.split('/').filter_map(|part| part.get(1..)?.split_once('@'));
        if parts.any(|(_, host)| host.contains(['.', ':'])) {
            return Err(
                "in an index's URL, write a / in the credentials as %2F, and an @ in the path as %40",
            );
        }
        let authorization = user.map(|user| match user.split_once(':').unwrap_or((user, "")) {
            ("", token) => format!("Bearer {}", decoded(token)),
            (name, password) => basic(&decoded(name), &decoded(password)),
        });
        Ok(Self { is_tls, authority: authority.to_ascii_lowercase(), path: path.into(), authorization })
    }

    pub fn origin(&self) -> String {
        format!("{}://{}", if self.is_tls { "https" } else { "http" }, self.authority)
    }

    /// `HOST:PORT`, as an allowlist takes it.
    pub fn endpoint(&self) -> String {
        match port_of(&self.authority) {
            Some(_) => self.authority.clone(),
            None => format!("{}:{}", self.authority, if self.is_tls { 443 } else { 80 }),
        }
    }
}

pub(crate) fn basic(name: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}")))
}

fn port_of(authority: &str) -> Option<&str> {
    authority.rsplit_once(':').map(|(_, port)| port).filter(|port| !port.ends_with(']'))
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

impl fmt::Display for PackageSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => write!(f, "{}{}", index.origin(), index.path),
            Self::Folder(folder) => folder.display().fmt(f),
        }
    }
}

impl fmt::Debug for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin(), self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misspelled_credentials_are_refused_and_not_taken_for_a_path() {
        let parse = PackageSource::parse;
        for text in ["me:secret@a.test/x", "https://me:1/secret@a.test/x", "https://to/k/en@a.test"] {
            assert!(parse(text).is_err(), "{text}");
        }
        for text in
            ["./a@b.c", "https://a.test/feed@Release/x", "https://a.test/@s.t/", "http://a:b%2F@a.test"]
        {
            assert!(parse(text).is_ok(), "{text}");
        }
    }
}
