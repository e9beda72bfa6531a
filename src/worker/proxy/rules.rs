//! Holds a request to the rules of its host. Pure.

use super::ProxyError;
use crate::output::RefusalReason;
use crate::policy::network::{RequestRule, Target, path};

/// Many frameworks take the method or the path from these headers or parameters, in place of the request's own.
const OVERRIDES: [&str; 5] =
    ["x-http-method", "x-http-method-override", "x-method-override", "x-original-url", "x-rewrite-url"];
/// `_method`, and Google's `$httpMethod`.
const OVERRIDING_PARAMETERS: [&str; 2] = ["-method", "-httpmethod"];

/// Returns the path and query to send. If the host has rules, the path is the normalized one that they allowed.
pub(crate) fn check<'a>(
    rules: &[RequestRule],
    target: &Target,
    (method, path_and_query): (&str, &str),
    mut headers: impl Iterator<Item = &'a str>,
) -> Result<String, ProxyError> {
    let canonical = target.canonical();
    let mut rules = rules.iter().filter(|rule| rule.is_for(&canonical)).peekable();
    if rules.peek().is_none() {
        return Ok(path_and_query.into());
    }
    let (path, query) = path_and_query.split_at(path_and_query.find('?').unwrap_or(path_and_query.len()));
    let refuse = |path: &str, reason| ProxyError::refused(format_args!("{method} {target}{path}"), reason);
    let path = path::normalize(path).map_err(|_| refuse(path, RefusalReason::Ambiguous))?;
    if headers.any(|name| OVERRIDES.contains(&&*plain_name(name)))
        || query.split(['?', '&', ';']).any(overrides)
    {
        return Err(refuse(&path, RefusalReason::Ambiguous));
    }
    match rules.any(|rule| rule.allows(method, &path)) {
        true => Ok(path + query),
        false => Err(refuse(&path, RefusalReason::NoRule)),
    }
}

fn overrides(parameter: &str) -> bool {
    let name = parameter.split('=').next().unwrap_or_default().replace('+', " ");
    let name = percent_encoding::percent_decode_str(&name).decode_utf8_lossy();
    // PHP reads a name up to a NUL or an index, and without the spaces before it.
    let name = plain_name(name.split(['\0', '[']).next().unwrap_or_default().trim_start());
    OVERRIDES.iter().chain(&OVERRIDING_PARAMETERS).any(|known| *known == name)
}

/// In lower case, with `-` for each mark. CGI and PHP give a program one name for `a-b`, `a_b` and `a.b`.
pub(super) fn plain_name(name: &str) -> String {
    name.chars().map(|it| if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { '-' }).collect()
}
