//! Choosing among the images of a layout or an archive. Pure.

use std::collections::BTreeSet;

use crate::error::excerpt;
use crate::image::Reference;
use crate::{Error, ErrorCode, Result};

const MAX_LISTED: usize = 12;

/// The one of `names` that `wanted` means. A name is a tag such as `1`, or a whole one such as `app:1`.
pub(super) fn choose<'a>(names: &[&'a str], wanted: Option<&str>) -> Result<&'a str> {
    let tag = wanted.unwrap_or("latest");
    let canonical = Reference::parse(tag).ok();
    let tests: [&dyn Fn(&str) -> bool; 3] = [
        &|name| name == tag,
        &|name| canonical.is_some() && Reference::parse(name).ok() == canonical,
        &|name| name.rsplit_once(':').is_some_and(|(_, last)| last == tag),
    ];
    for test in tests {
        let mut found = BTreeSet::from_iter(names.iter().copied().filter(|name| test(name))).into_iter();
        if let (Some(name), None) = (found.next(), found.next()) {
            return Ok(name);
        }
    }
    let error = match wanted {
        Some(tag) => {
            Error::new(ErrorCode::NotFound, format!("no one image in it has the tag \"{}\"", excerpt(tag)))
        }
        None => Error::request("it holds several images"),
    };
    Err(error.with_hint(match names {
        [] => "It has no tags, so save one image alone and name only the path".into(),
        _ => format!("Put one of its tags after the path and a colon: {}", listed(names.iter().copied())),
    }))
}

/// The first few of the names that an image's author chose.
pub(super) fn listed<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names = BTreeSet::from_iter(names);
    let more = (names.len() > MAX_LISTED).then(|| "and more".into());
    Vec::from_iter(names.into_iter().take(MAX_LISTED).map(excerpt).chain(more)).join(", ")
}
