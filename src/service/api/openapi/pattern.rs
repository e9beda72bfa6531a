//! Regular expressions for the document, in the syntax that every validator has.

pub const NO_NUL: &str = r"^[^\x00]*$";
pub const NAME: &str = r"^[^\x00]+$";
pub const VARIABLE: &str = r"^[^\x00=]+$";
/// A relative path whose last component is not empty, `.` or `..`.
pub const FILE: &str = r"^([^\x00/][^\x00]*/)?([^\x00/.]|\.[^\x00/.]|\.\.[^\x00/])[^\x00/]*$";
/// As [`FILE`], but it may be absolute or end in slashes.
pub const REMOVABLE: &str = r"^([^\x00]*/)?([^\x00/.]|\.[^\x00/.]|\.\.[^\x00/])[^\x00/]*/*$";
pub const HEX: &str = "^([0-9A-Fa-f]{2})*$";

/// Padded, with ASCII white space anywhere.
pub fn base64() -> String {
    let gap = r"[ \t\n\f\r]*";
    let digit = format!("[A-Za-z0-9+/]{gap}");
    let last = format!("{digit}[AQgw]{gap}={gap}={gap}|{digit}{digit}[AEIMQUYcgkosw048]{gap}={gap}");
    format!("^{gap}({digit}{digit}{digit}{digit})*({last})?$")
}

/// A group that matches any of the words, in any case.
pub fn any_of<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let spell = |letter: char| match letter {
        _ if letter.is_ascii_alphabetic() => {
            format!("[{}{}]", letter.to_ascii_lowercase(), letter.to_ascii_uppercase())
        }
        _ if r"\^$.|?*+()[]{}".contains(letter) => format!(r"\{letter}"),
        _ => letter.into(),
    };
    let words = words.into_iter().map(|word| String::from_iter(word.chars().map(spell)));
    format!("({})", Vec::from_iter(words).join("|"))
}
