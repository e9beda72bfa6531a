//! The readers of a Dockerfile and of a `.dockerignore`.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use super::is_printable;
use crate::fs::dockerignore::Dockerignore;
use crate::image::ImageConfig;
use crate::image::dockerfile::{Action, Base, Dockerfile, Stages};

/// An accepted Dockerfile uses only earlier stages and the images that it listed, and writes only within the image.
pub fn dockerfile(bytes: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(bytes) else { return false };
    let ignore = Dockerignore::parse(text);
    assert!(!ignore.excludes_all_in("a".as_ref()) || ignore.excludes("a/b".as_ref()));
    let arguments = BTreeMap::from([("A".into(), "a 'b' $A".into())]);
    let planned = Dockerfile::parse(text).and_then(|file| {
        let stages = Stages::select(&file, &arguments, None)?;
        Ok((stages.steps(|_| ImageConfig::default())?, stages.images))
    });
    let (stages, images) = match planned {
        Ok(planned) => planned,
        Err(error) => return is_printable(&error),
    };
    for (done, stage) in stages.iter().enumerate() {
        let is_known = |base: &Base| match base {
            Base::Scratch => true,
            Base::Stage(index) => stages[..done].iter().any(|earlier| earlier.index == *index),
            Base::Image(name) => images.contains_key(name),
        };
        assert!(is_known(&stage.base) && stage.config.check().is_ok());
        for step in &stage.steps {
            assert!(!step.text.contains(char::is_control));
            match &step.action {
                Action::Run(run) => assert!(!run.argv.is_empty()),
                Action::Copy(copy) => {
                    let path = Path::new(&copy.target.path);
                    assert!(path.is_absolute() && path.components().all(|part| part != Component::ParentDir));
                    assert!(copy.from.iter().all(is_known));
                }
            }
        }
    }
    true
}
