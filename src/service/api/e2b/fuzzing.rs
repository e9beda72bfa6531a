//! What must hold for any bytes that reach the two framings. A `cargo fuzz` target includes this file too.

use super::envelope::{self, Envelopes};
use super::multipart::{MAX_HEAD, Parts, Piece};

/// Each part's file name and content.
type Files = Vec<(Option<Vec<u8>>, Vec<u8>)>;

/// However the bytes are split, the outcome is the same. Returns how many messages and parts they held.
pub fn framing(bytes: &[u8]) -> usize {
    let (messages, files) = (messages_of(bytes, usize::MAX), files_of(bytes, usize::MAX));
    for step in [1, 7] {
        assert_eq!(messages_of(bytes, step), messages);
        assert_eq!(files_of(bytes, step), files);
    }
    let again = Vec::from_iter(messages.0.iter().flat_map(|message| envelope::wrap(0, message)));
    assert!(bytes.starts_with(&again));
    let _ = Parts::new(&[b"multipart/form-data", bytes].concat());
    messages.0.len() + files.0.len()
}

/// Also says whether the stream was refused.
fn messages_of(bytes: &[u8], step: usize) -> (Vec<Vec<u8>>, bool) {
    let (mut envelopes, mut messages) = (Envelopes::default(), Vec::new());
    for chunk in bytes.chunks(step) {
        envelopes.push(chunk);
        loop {
            match envelopes.next_message() {
                Ok(Some(message)) => messages.push(message.into()),
                Ok(None) => break,
                Err(_) => return (messages, true),
            }
        }
        assert!(envelopes.pending() < envelope::MAX_MESSAGE + 5);
    }
    (messages, false)
}

/// The whole parts, and whether the body was whole or refused.
fn files_of(bytes: &[u8], step: usize) -> (Files, Option<bool>) {
    let Some(Ok(mut parts)) = Parts::new(b"multipart/form-data; boundary=b") else { panic!("a good type") };
    let (mut files, mut open) = (Files::new(), None);
    for chunk in bytes.chunks(step) {
        parts.push(chunk);
        loop {
            match parts.next_piece() {
                Ok(Some(Piece::Start(name))) => {
                    assert!(name.as_ref().is_none_or(|name| name.len() < MAX_HEAD));
                    assert!(open.replace((name, Vec::new())).is_none());
                }
                Ok(Some(Piece::Data(data))) => open.as_mut().expect("a part has begun").1.extend(data),
                Ok(Some(Piece::End)) => files.push(open.take().expect("a part has begun")),
                Ok(None) => break,
                Err(_) => return (files, None),
            }
        }
    }
    (files, Some(parts.is_done()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORDS: [&[u8]; 12] = [
        b"--b",
        b"\r\n--b",
        b"\r\n",
        b"\r\n\r\n",
        b"--",
        b"Content-Disposition: form-data; name=\"file\"; filename=\"",
        b"\"",
        b"; boundary=",
        b"%22\\",
        b"\0\0\0\0\x02",
        b"\0\0\0\0\0",
        b"\0\xff",
    ];

    #[test]
    fn any_bytes_are_framed_alike_however_they_are_split() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut case = || {
            let words = Vec::from_iter((0..random.usize(..24)).map(|_| random.choice(WORDS).unwrap()));
            framing(&words.concat())
        };
        let found: usize = (0..5000).map(|_| case()).sum();
        assert!(found > 1000, "only {found} messages and parts were found");
    }

    #[test]
    fn a_forms_files_come_out_whole_and_endless_headers_are_refused() {
        let body = b"preamble\r\n--b\r\ncontent-disposition: form-data; name=\"filename=x\"; filename=\"a/%22;\\\\\"\r\n\r\n\
                     one\r\n-b\r\n--b\r\n\r\n\r\n--b--\r\n";
        let files = vec![(Some(b"a/\";\\".into()), b"one\r\n-b".into()), (None, Vec::new())];
        assert_eq!(files_of(body, 3), (files, Some(true)));
        assert_eq!(files_of(&[&b"--b\r\n"[..], &[b'x'; MAX_HEAD]].concat(), 4096).1, None);
    }
}
