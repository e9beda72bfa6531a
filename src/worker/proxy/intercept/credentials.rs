//! Finds placeholders in a request's credential headers, and puts the secrets in their place. Pure.
//!
//! A placeholder counts only where it is the whole credential. Anywhere else, a server might store or repeat it.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{HeaderMap, HeaderName, HeaderValue};

use super::blank::Blanker;
use crate::policy::secrets::placeholder;
use crate::worker::proxy::ProxyError;
use crate::worker::proxy::protocol::{SecretScope, SecretValue};

const MAX_SCHEME: usize = 32;

/// One placeholder.
pub(crate) struct Found<'a> {
    /// The secret's.
    pub name: &'a str,
    header: HeaderName,
    place: Place,
}

enum Place {
    /// After this scheme and its space, or after nothing.
    After(String),
    /// In Basic authentication, with the other half.
    User {
        password: Vec<u8>,
    },
    Password {
        user: Vec<u8>,
    },
}

/// At most one in each header.
pub(crate) fn find<'a>(headers: &HeaderMap, secrets: &[&'a SecretScope]) -> Vec<Found<'a>> {
    let find_in = |header: &HeaderName| {
        // Servers join a header's values, which would put the guest's text beside the secret.
        let [value] = Vec::from_iter(headers.get_all(header))[..] else { return None };
        let mut secrets =
            secrets.iter().filter(|secret| secret.headers.iter().any(|own| own == header.as_str()));
        secrets.find_map(|secret| {
            let place = place(value.to_str().ok()?, &placeholder(&secret.name))?;
            Some(Found { name: &secret.name, header: header.clone(), place })
        })
    };
    headers.keys().filter_map(find_in).collect()
}

fn place(value: &str, placeholder: &str) -> Option<Place> {
    let Some((scheme, credential)) = value.split_once(' ') else {
        return (value == placeholder).then(|| Place::After(String::new()));
    };
    if !scheme.eq_ignore_ascii_case("basic") {
        let is_word = scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let fits = is_word && scheme.len() <= MAX_SCHEME && credential.trim_start() == placeholder;
        return fits.then(|| Place::After(format!("{scheme} ")));
    }
    let pair = BASE64_STANDARD.decode(credential.trim_start()).ok()?;
    let (user, password) = pair.split_at(pair.iter().position(|byte| *byte == b':')?);
    match (user, &password[1..]) {
        (user, password) if password == placeholder.as_bytes() => Some(Place::Password { user: user.into() }),
        (user, password) if user == placeholder.as_bytes() => Some(Place::User { password: password.into() }),
        _ => None,
    }
}

impl Found<'_> {
    /// Also has `blanker` look for what it wrote.
    pub fn replace(
        &self,
        headers: &mut HeaderMap,
        values: &[SecretValue],
        blanker: &mut Blanker,
    ) -> Result<(), ProxyError> {
        let withdrawn = || ProxyError::Failed(403, format!("the secret {} has been withdrawn", self.name));
        let secret = &values.iter().find(|secret| secret.name == self.name).ok_or_else(withdrawn)?.value;
        let mut basic = |pair: [&[u8]; 2]| {
            let encoded = BASE64_STANDARD.encode(pair.join(&b':'));
            blanker.add_encoded(&encoded);
            format!("Basic {encoded}")
        };
        let text = match &self.place {
            Place::After(scheme) => format!("{scheme}{secret}"),
            Place::User { password } => basic([secret.as_bytes(), password]),
            Place::Password { user } => basic([user, secret.as_bytes()]),
        };
        let invalid =
            |_| ProxyError::gateway(format_args!("the secret {} does not fit in a header", self.name));
        headers.insert(&self.header, HeaderValue::from_str(&text).map_err(invalid)?);
        Ok(())
    }
}
