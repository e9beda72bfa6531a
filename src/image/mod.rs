//! OCI images: their names, where they come from, and their cache on the host.

mod config;
pub(crate) mod dockerfile;
mod reference;
mod source;
mod store;

pub(crate) use config::ImageConfig;
pub(crate) use reference::Reference;
pub(crate) use source::{RegistryAccess, Source};
pub(crate) use store::{ImageRecord, Layer, LayerRecord, StepKey, Store};
