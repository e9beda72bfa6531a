//! The framing of a stream in the Connect protocol: a byte of flags, a length in 4 bytes, and a message.
//!
//! It imports nothing, so that a `cargo fuzz` target can include it.

pub const MAX_MESSAGE: usize = 4 << 20;
pub const END_OF_STREAM: u8 = 2;
const HEAD: usize = 5;

/// Splits what a client sends into messages.
#[derive(Default)]
pub struct Envelopes {
    buffer: Vec<u8>,
    /// How much of `buffer` has been given out.
    taken: usize,
}

pub fn wrap(flags: u8, message: &[u8]) -> Vec<u8> {
    [&[flags][..], &u32::try_from(message.len()).unwrap_or(u32::MAX).to_be_bytes(), message].concat()
}

impl Envelopes {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        self.buffer.extend_from_slice(bytes);
    }

    /// `None` until the next one is whole.
    pub fn next_message(&mut self) -> Result<Option<&[u8]>, &'static str> {
        let Some((&[flags, a, b, c, d], rest)) = self.buffer[self.taken..].split_first_chunk::<HEAD>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if flags != 0 {
            return Err("a message has flags. Send it uncompressed");
        }
        if length > MAX_MESSAGE {
            return Err("a message is over 4 MiB. Send smaller ones");
        }
        let message = rest.get(..length);
        self.taken += message.map_or(0, |_| HEAD + length);
        Ok(message)
    }

    /// The bytes that it holds of a message that is not whole.
    pub fn pending(&self) -> usize {
        self.buffer.len() - self.taken
    }
}
