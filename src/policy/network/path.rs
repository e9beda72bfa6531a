//! A request's path in the one spelling that rules are compared with, and that the server is sent.

use percent_encoding::percent_decode;

use super::ParseError;

/// How many layers of percent-encoding are looked through. Each server on the way may remove one.
const MAX_DECODINGS: usize = 3;
/// Some server ends a segment, or the path, at each of these.
const ENDS: [char; 5] = ['/', '\\', '?', '#', ';'];

/// RFC 3986, section 6.2.2, and repeated slashes become one. A path that servers read in different ways is refused.
pub(crate) fn normalize(path: &str) -> Result<String, ParseError> {
    let rest = path.strip_prefix('/').ok_or("it does not start with /")?;
    if rest.contains(['\\', '?', '#']) {
        return Err("it has a \\, ? or #");
    }
    let (mut segments, mut is_folder) = (Vec::new(), false);
    for segment in rest.split('/') {
        let segment = canonical(segment)?;
        is_folder = matches!(&*segment, "" | "." | "..");
        match &*segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(check(segment)?),
        }
    }
    segments.extend(is_folder.then(String::new));
    Ok(format!("/{}", segments.join("/")))
}

/// Whether a normalized `path` is one that `pattern` stands for.
pub(super) fn matches(pattern: &str, path: &str) -> bool {
    let (mut wanted, mut given) = (pattern.split('/').peekable(), path.split('/'));
    loop {
        match (wanted.next(), given.next()) {
            (None, None) => return true,
            // Many servers take `/models/` for `/models`, which is not beneath it.
            (Some("*"), Some(segment)) if wanted.peek().is_none() => {
                return pattern == "/*"
                    || decodings(segment).all(|text| !text.is_empty() && !text.starts_with(ENDS));
            }
            (Some("*"), Some(segment))
                if !segment.is_empty() && !decodings(segment).any(|text| text.contains(ENDS)) => {}
            (Some(wanted), Some(segment)) if wanted == segment && wanted != "*" => {}
            _ => return false,
        }
    }
}

/// Decodes the unreserved characters, and encodes the others in capitals.
fn canonical(segment: &str) -> Result<String, ParseError> {
    let (mut text, mut bytes) = (String::new(), segment.bytes());
    while let Some(byte) = bytes.next() {
        let (byte, is_plain) = match byte {
            b'%' => {
                let (digits, mut decoded) =
                    ([bytes.next(), bytes.next()].map(Option::unwrap_or_default), [0]);
                hex::decode_to_slice(digits, &mut decoded)
                    .map_err(|_| "a % is not followed by two hex digits")?;
                (decoded[0], decoded[0].is_ascii_alphanumeric() || b"-._~".contains(&decoded[0]))
            }
            byte => (byte, byte.is_ascii_graphic()),
        };
        match is_plain {
            true => text.push(byte.into()),
            false => text.push_str(percent_encoding::percent_encode_byte(byte)),
        }
    }
    Ok(text)
}

fn check(segment: String) -> Result<String, ParseError> {
    for text in decodings(&segment) {
        // Overlong UTF-8 is one more way to write a dot.
        if text.contains(|it: char| it.is_control() || it == char::REPLACEMENT_CHARACTER) {
            return Err("it has a control character, or is not UTF-8");
        }
        // Some servers drop the spaces around a segment.
        if text.split(ENDS).any(|part| matches!(part.trim(), "." | "..")) {
            return Err("it hides a . or .. segment");
        }
    }
    Ok(segment)
}

/// `segment` after each further decoding.
fn decodings(segment: &str) -> impl Iterator<Item = String> {
    let decode = |text: &String| Some(percent_decode(text.as_bytes()).decode_utf8_lossy().into_owned());
    std::iter::successors(Some(segment.to_owned()), decode).skip(1).take(MAX_DECODINGS)
}
