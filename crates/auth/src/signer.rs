//! Sends an HTTP request as `auth` says: with a bearer token, or signed with AWS's keys.

use forebay_core::Fault;
use forebay_core::settings::{SettingError, Settings};
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Client, Request, RequestBuilder, Response};

use crate::{Audience, AuthSettings, Tokens};

/// Confluent's registry takes as headers what its brokers take as extensions.
const CONFLUENT_HEADERS: [(&str, &str); 2] =
    [("logicalCluster", "target-sr-cluster"), ("identityPoolId", "confluent-identity-pool-id")];

/// The default sends requests as they are.
#[derive(Default)]
pub struct Signer(Method);

#[derive(Default)]
enum Method {
    #[default]
    None,
    Bearer(Tokens, HeaderMap),
    #[cfg(feature = "aws")]
    SigV4(Box<crate::aws::RequestSigner>),
}

/// The service's answer, and what it might echo that an error must not show.
type Sent = (reqwest::Result<Response>, Vec<String>);

impl Signer {
    pub fn new(
        auth: Option<&AuthSettings>,
        audience: Audience,
        table: &Settings,
    ) -> Result<Self, SettingError> {
        let Some(auth) = auth else { return Ok(Self::default()) };
        #[cfg(feature = "aws")]
        if let (crate::AuthType::Aws, Audience::Catalog { host }) = (auth.r#type, audience) {
            auth.check(audience)?;
            return Ok(Self(Method::SigV4(crate::aws::RequestSigner::new(auth, host).into())));
        }
        let (tokens, mut headers) = (auth.tokens(audience, table)?, HeaderMap::new());
        for (name, value) in &auth.extensions {
            let header = CONFLUENT_HEADERS.iter().find(|it| it.0 == name).ok_or_else(|| {
                let known = CONFLUENT_HEADERS.map(|it| it.0);
                SettingError::unknown("extension", name, known).at(name).at("extensions").at("auth")
            })?;
            headers.insert(header.1, HeaderValue::try_from(value).expect("it is checked"));
        }
        Ok(Self(Method::Bearer(tokens, headers)))
    }

    pub fn is_set(&self) -> bool {
        !matches!(self.0, Method::None)
    }

    pub fn tokens(&self) -> Option<&Tokens> {
        if let Method::Bearer(tokens, _) = &self.0 { Some(tokens) } else { None }
    }

    /// The keys that it signs with, and their region if the config or the host names it.
    #[cfg(feature = "aws")]
    pub fn aws(&self) -> Option<(crate::aws::Keys, Option<String>)> {
        if let Method::SigV4(signer) = &self.0 { Some(signer.keys_and_region()) } else { None }
    }

    /// A fault is the issuer's. A token that the service refuses is replaced once, since it may
    /// have been revoked, or the issuer's key changed.
    pub async fn send(&self, request: RequestBuilder) -> Result<Sent, Fault> {
        let (client, request) = match request.build_split() {
            (client, Ok(request)) => (client, request),
            (_, Err(error)) => return Ok((Err(error), Vec::new())),
        };
        let again = self.tokens().zip(request.try_clone());
        let sent = self.send_once(&client, request).await?;
        match (&sent.0, again) {
            // For a token that has expired, Iceberg answers 419 and many gateways 403.
            (Ok(reply), Some((tokens, request)))
                if matches!(reply.status().as_u16(), 401 | 403 | 419) =>
            {
                tokens.forget();
                let is_same = sent.1 == [tokens.get().await?.expose()];
                if is_same { Ok(sent) } else { self.send_once(&client, request).await }
            }
            _ => Ok(sent),
        }
    }

    async fn send_once(&self, client: &Client, mut request: Request) -> Result<Sent, Fault> {
        let secrets = match &self.0 {
            Method::None => Vec::new(),
            Method::Bearer(tokens, headers) => {
                let token = tokens.get().await?;
                request.headers_mut().extend(headers.clone());
                request.headers_mut().extend(token.headers.clone());
                vec![token.expose().to_owned()]
            }
            #[cfg(feature = "aws")]
            Method::SigV4(signer) => signer.sign(&mut request).await?,
        };
        Ok((client.execute(request).await, secrets))
    }
}
