//! Lets the service send a result to a URL that a tenant chose, under the proxy's rules.

use hyper::{Request, header};

use super::client::{Client, Reach, failed};
use super::dial::Dialer;
use super::url::Url;
use crate::error::Context;
use crate::{Error, ErrorCode, Policy, Result};

const MAX_URL: usize = 2048;

impl Policy {
    /// Refuses a URL whose host this policy does not list. Its address is checked only when it is connected to.
    #[doc(hidden)]
    pub fn check_url(&self, url: &str) -> Result<()> {
        self.listed_url(url).map(drop)
    }

    /// Sends one PUT from the host, and follows no redirect. Any status but 2xx is an error.
    #[doc(hidden)]
    pub async fn put_json(&self, url: &str, json: String) -> Result<()> {
        let url = self.listed_url(url)?;
        let request = Request::put("/").header(header::CONTENT_TYPE, "application/json").body(json);
        let client = Client::new(self.clone(), Reach::Allowlist, Dialer::from_environment()?);
        match client.send(&url, request.doing("make a request")?).await?.status {
            status if status.is_success() => Ok(()),
            status => Err(failed(&url.target, format_args!("answered {status}"))),
        }
    }

    fn listed_url(&self, url: &str) -> Result<Url> {
        if url.len() > MAX_URL {
            return Err(Error::too_large(format!("it is over {MAX_URL} bytes")));
        }
        let url = Url::parse(url).map_err(Error::request)?;
        match self.lists_target(&url.target) {
            true => Ok(url),
            false => Err(Error::new(ErrorCode::PermissionDenied, format!("{} is not allowed", url.target))),
        }
    }
}
