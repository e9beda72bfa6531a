//! Strings that a client attaches to a sandbox or a job. They appear in the audit log.

use std::collections::BTreeMap;

use crate::service::failure::{ApiResult, Failure};

pub(super) const MAX_LABELS: usize = 32;
pub(super) const MAX_LABEL_NAME: usize = 64;
pub(super) const MAX_LABEL_VALUE: usize = 256;

pub(super) type Labels = BTreeMap<String, String>;

pub(super) fn checked(labels: Labels) -> ApiResult<Labels> {
    let fits = |(name, value): (&String, &String)| {
        (1..=MAX_LABEL_NAME).contains(&name.chars().count()) && value.chars().count() <= MAX_LABEL_VALUE
    };
    if labels.len() > MAX_LABELS || !labels.iter().all(fits) {
        let why = format!(
            "give at most {MAX_LABELS}, with names of 1 to {MAX_LABEL_NAME} characters and values of up to \
             {MAX_LABEL_VALUE}"
        );
        return Err(Failure::invalid("labels", why));
    }
    Ok(labels)
}
