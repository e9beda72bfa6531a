//! `COPY`, `ADD` and `WORKDIR`. The host reads only the context: workers read stages, unpack and write.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::cache::digest_of;
use super::{ImageBuilder, diff_ids};
use crate::fs::copy_sources::{SourceTree, send_text};
use crate::fs::stream::{BUFFER, TransferError};
use crate::image::dockerfile::{CopyStep, Step};
use crate::image::{Layer, LayerRecord};
use crate::supervisor::files::on_thread;
use crate::supervisor::images::layers::Reserved;
use crate::wire::files::{FileCall, frame};
use crate::{Error, ErrorCode, Result, Sandbox};

impl ImageBuilder<'_> {
    /// `hash` is that of the sources, if they are in the context.
    pub(super) async fn copy(
        &self,
        step: &Step,
        copy: &CopyStep,
        hash: Option<[u8; 32]>,
        parents: &[Arc<Layer>],
    ) -> Result<Arc<Layer>> {
        let from = copy.from.as_ref().map(|base| self.layers_of(base));
        // All that decides the layer's content is known before it is made.
        let diff_id = digest_of(&(
            &copy.target,
            &copy.texts,
            hash,
            from.map(|layers| (&copy.patterns, diff_ids(layers))),
        ))?;
        let key = self.cache.key(parents, &diff_id)?;
        let reserved = self.images.reserve_layer(parents, &key).await?;
        self.report_step(step, matches!(reserved, Reserved::Ready(_)));
        let reservation = match reserved {
            Reserved::Ready(layer) => return Ok(layer),
            Reserved::Missing(reservation) => reservation,
        };
        let mut draft = self.images.draft(self.policy, parents, reservation).await?;
        let (sandbox, _lease) = match from {
            Some(layers) => Some(self.images.view(layers, &key).await?).unzip(),
            None => (None, None),
        };
        draft.step = Some(key);
        let (tree, patterns, texts) = (self.context.tree.clone(), copy.patterns.clone(), copy.texts.clone());
        let send = move |mut stream| async move {
            stream = match &sandbox {
                Some(sandbox) => send_from_stage(stream, sandbox, patterns, tree.max_bytes).await?,
                None => send_from_context(stream, tree, patterns, hash).await?,
            };
            let mut rest = Vec::new();
            texts.iter().try_for_each(|(name, text)| send_text(&mut rest, name, text))?;
            stream.write_all(&[rest, frame(None)?].concat()).await?;
            Ok(stream)
        };
        let bytes = draft.ask(FileCall::CopyIn(copy.target.clone(), draft.rules.clone()), send).await;
        draft
            .finish(bytes.map(|bytes| LayerRecord {
                bytes,
                diff_id: Some(diff_id),
                ..LayerRecord::default()
            }))
            .await
    }
}

async fn send_from_context(
    stream: UnixStream,
    tree: Arc<SourceTree>,
    patterns: Vec<String>,
    hash: Option<[u8; 32]>,
) -> Result<UnixStream, TransferError> {
    let (sent, stream) = on_thread(stream, move |stream| {
        let mut stream = BufWriter::with_capacity(BUFFER, stream);
        let sent = tree.send(&patterns, &mut stream)?;
        Ok(stream.flush().map(|()| sent)?)
    })
    .await?;
    // Otherwise the cache would hold this content under the name of the earlier one.
    if Some(sent) != hash {
        return Err(Error::request("its files changed during the build").with_hint("Build again").into());
    }
    Ok(stream)
}

async fn send_from_stage(
    mut stream: UnixStream,
    sandbox: &Sandbox,
    patterns: Vec<String>,
    max_bytes: u64,
) -> Result<UnixStream, TransferError> {
    let relay =
        |mut sources| async move { Ok(tokio::io::copy(&mut sources, &mut stream).await.map(|_| stream)?) };
    let relayed = sandbox.write_with(FileCall::CopyOut { patterns, max_bytes }, relay).await;
    sandbox.stop().await;
    relayed.map_err(|error| match error.code() {
        // The stream broke, and the worker at its other end knows why.
        ErrorCode::Internal => io::Error::other(error).into(),
        _ => error.into(),
    })
}
