//! OCI images: their names, and where they come from.

#![allow(dead_code, unused_imports, reason = "nothing pulls an image yet")]

mod config;
mod reference;
mod source;

pub(crate) use config::ImageConfig;
pub(crate) use reference::Reference;
pub(crate) use source::{LayerDescriptor, RegistryAccess, Source};
