//! Holds a request to the rules of its host. Pure.

use super::ProxyError;
use crate::output::RefusalReason;
use crate::policy::network::{RequestRule, Target, path};

/// Many frameworks take the method or the path from these, in place of the request's own.
const OVERRIDES: [&str; 5] =
    ["x-http-method", "x-http-method-override", "x-method-override", "x-original-url", "x-rewrite-url"];
const METHOD_PARAMETER: &str = "_method";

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
    // CGI gives a program the same name for a header with `_` as for one with `-`.
    let is_override = |name: &str| OVERRIDES.contains(&&*name.to_ascii_lowercase().replace('_', "-"));
    if headers.any(is_override) || query.split(['?', '&', ';']).any(names_a_method) {
        return Err(refuse(&path, RefusalReason::Ambiguous));
    }
    match rules.any(|rule| rule.allows(method, &path)) {
        true => Ok(path + query),
        false => Err(refuse(&path, RefusalReason::NoRule)),
    }
}

fn names_a_method(parameter: &str) -> bool {
    let name = parameter.split('=').next().unwrap_or_default();
    percent_encoding::percent_decode_str(name).decode_utf8_lossy().eq_ignore_ascii_case(METHOD_PARAMETER)
}
