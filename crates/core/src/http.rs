//! The one place that builds an HTTP client.

use std::fmt::Display;
use std::time::Duration;

use reqwest::{Client, redirect};

use crate::tls::TlsSettings;
use crate::{Cause, Fault, blocking};

/// How a client reaches one service.
#[derive(Debug, Default)]
pub struct HttpClient<'a> {
    /// The service, for errors.
    pub label: &'a str,
    /// `None` for plain HTTP, which spares reading the system's certificates.
    pub tls: Option<&'a TlsSettings>,
    /// The limit for a whole request.
    pub timeout: Option<Duration>,
    /// A followed redirect turns a POST into a GET, and takes its headers elsewhere.
    pub follows_redirects: bool,
    pub offers_http2: bool,
}

impl HttpClient<'_> {
    /// Reads the TLS files, so a new client uses renewed certificates.
    pub fn build(&self) -> Result<Client, Fault> {
        let halt = |error: &dyn Display| {
            Fault::halt(format!("cannot use TLS with {}: {error}", self.label)).because(Cause::Tls)
        };
        let mut builder =
            Client::builder().user_agent(concat!("forebay/", env!("CARGO_PKG_VERSION")));
        if !self.follows_redirects {
            builder = builder.redirect(redirect::Policy::none());
        }
        if let Some(timeout) = self.timeout {
            builder = builder.timeout(timeout);
        }
        let builder = match self.tls {
            None => builder.tls_certs_only([]),
            Some(tls) => {
                let mut config = blocking(|| tls.client_config()).map_err(|error| halt(&error))?;
                if self.offers_http2 {
                    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
                }
                builder.tls_backend_preconfigured(config)
            }
        };
        builder.build().map_err(|error| halt(&error))
    }
}
