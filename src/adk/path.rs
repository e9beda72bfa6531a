//! adk-rust's rule for paths: relative, and beneath the workspace.

use std::path::{Component, Path};

use adk_sandbox::SandboxError;

/// adk-sandbox's own check takes a backslash for a separator, and so lets `a\b/../..` through.
pub(super) fn validate(path: &str) -> Result<&str, SandboxError> {
    let depth = Path::new(path).components().try_fold(0_usize, |depth, part| match part {
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        Component::ParentDir => depth.checked_sub(1),
        Component::RootDir | Component::Prefix(_) => None,
    });
    match depth {
        Some(_) if !path.is_empty() => Ok(path),
        _ => Err(SandboxError::PathTraversal { path: path.into() }),
    }
}
