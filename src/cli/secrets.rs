//! `--secret`.

use std::collections::BTreeMap;

use stockade::{Error, Policy, Result, Secret};

use crate::console::bad_request;

/// Each of `specs` is `NAME@HOST[:PORT]`. No error repeats one, since it may be the key itself.
pub fn add(policy: Policy, specs: &[String]) -> Result<Policy> {
    let mut secrets = BTreeMap::new();
    for spec in specs {
        let (name, host) = spec.split_once('@').ok_or_else(|| {
            bad_request("it takes a variable's name and a host")
                .with_field("--secret")
                .with_hint("Write it as EXAMPLE_API_KEY@api.example.com")
        })?;
        let secret = secrets.remove(name).unwrap_or_else(|| Secret::from_env(name)).host(host);
        let refusal = |error: Error| {
            error.hint().into_iter().fold(bad_request(error.cause()).with_field("--secret"), Error::with_hint)
        };
        Policy::default().secret(name, secret.clone()).check_values().map_err(refusal)?;
        secrets.insert(name, secret);
    }
    Ok(secrets.into_iter().fold(policy, |policy, (name, secret)| policy.secret(name, secret)))
}
