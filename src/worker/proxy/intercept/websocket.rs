//! Carries a WebSocket (RFC 6455). The guest's frames pass as they are, and the server's have the secrets blanked.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::blank::Blanker;

const FIN: u8 = 0x80;
/// The bits that only an extension may set.
const RESERVED: u8 = 0x70;
/// Set in the opcode of each control frame.
const CONTROL: u8 = 0x08;
const OPCODE: u8 = 0x0f;
const MAX_CONTROL: u64 = 125;
/// A longer frame is passed on in fragments.
const MAX_FRAGMENT: u64 = 64 << 10;

pub(super) async fn relay(
    guest: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
    blanker: Blanker,
) -> io::Result<()> {
    let ((mut from_guest, to_guest), (from_server, mut to_server)) =
        (tokio::io::split(guest), tokio::io::split(server));
    let up = async {
        tokio::io::copy(&mut from_guest, &mut to_server).await?;
        to_server.shutdown().await?;
        std::future::pending().await
    };
    tokio::select! {
        ended = up => ended,
        ended = pass_frames(BufReader::new(from_server), to_guest, blanker) => ended,
    }
}

/// Until the server closes.
pub(crate) async fn pass_frames(
    mut server: impl AsyncRead + Unpin,
    mut guest: impl AsyncWrite + Unpin,
    mut blanker: Blanker,
) -> io::Result<()> {
    while let Ok(first) = server.read_u8().await {
        let mut left = match server.read_u8().await? {
            length @ ..126 => length.into(),
            126 => server.read_u16().await?.into(),
            127 => server.read_u64().await?,
            // A server never masks a frame.
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        if first & RESERVED != 0 || first & CONTROL != 0 && left > MAX_CONTROL {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut opcode = first & OPCODE;
        loop {
            let mut payload = vec![0; usize::try_from(left.min(MAX_FRAGMENT)).map_err(io::Error::other)?];
            left -= server.read_exact(&mut payload).await? as u64;
            let fin = if left == 0 { first & FIN } else { 0 };
            let payload = match (first & CONTROL, fin) {
                (CONTROL, _) => blanker.blank(&payload),
                (_, FIN) => [blanker.push(&payload), blanker.finish()].concat(),
                _ => blanker.push(&payload),
            };
            guest.write_all(&frame(fin | std::mem::take(&mut opcode), &payload)).await?;
            guest.flush().await?;
            if left == 0 {
                break;
            }
        }
    }
    guest.shutdown().await
}

fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let length = match (u8::try_from(payload.len()), u16::try_from(payload.len())) {
        (Ok(length @ ..126), _) => vec![length],
        (_, Ok(length)) => [&[126][..], &length.to_be_bytes()].concat(),
        _ => [&[127][..], &(payload.len() as u64).to_be_bytes()].concat(),
    };
    [&[first][..], &length, payload].concat()
}
