//! What AWS's keys sign: the tokens of MSK and RDS, which are presigned URLs, and HTTP requests.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, SignableBody, SignableRequest, SignatureLocation, SigningInstructions,
    SigningSettings, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use forebay_core::settings::SettingError;
use forebay_core::{Cause, Fault};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Request;
use reqwest::header::HeaderValue;

use super::{Chain, Keys, LABEL};
use crate::renewal::Issuer;
use crate::token::Issued;
use crate::{Audience, AuthSettings, Token};

/// The longest that MSK and RDS allow.
const TOKEN_LIFE: Duration = Duration::from_secs(900);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

async fn region(chain: &Chain) -> Result<String, Fault> {
    let unknown = || Fault::halt("no AWS region is known; set `auth.region` or AWS_REGION");
    chain.region().await.map(|it| it.to_string()).ok_or_else(unknown)
}

fn unsignable(error: impl std::fmt::Display) -> Fault {
    Fault::halt(format!("cannot sign with AWS's keys: {error}")).because(Cause::Credentials)
}

fn signature(
    keys: Credentials,
    (region, service): (&str, &str),
    settings: SigningSettings,
    (method, url, body): (&str, &str, &[u8]),
) -> Result<SigningInstructions, Fault> {
    let identity = keys.into();
    let parameters = SigningParams::builder().identity(&identity).region(region).name(service);
    let parameters = parameters.time(SystemTime::now()).settings(settings).build();
    let request = SignableRequest::new(method, url, [].into_iter(), SignableBody::Bytes(body));
    let signed = sign(request.map_err(unsignable)?, &parameters.map_err(unsignable)?.into());
    Ok(signed.map_err(unsignable)?.into_parts().0)
}

pub(crate) struct Presigner {
    chain: Chain,
    /// For RDS, the URL to sign without its scheme. `None` for MSK.
    database: Option<String>,
}

impl Presigner {
    pub fn new(auth: &AuthSettings, audience: Audience) -> Result<Self, SettingError> {
        let (host, database) = match audience {
            Audience::Kafka { broker } => (broker, None),
            Audience::Postgres { host, port, user } => {
                let user = utf8_percent_encode(user, ESCAPED);
                (host, Some(format!("{host}:{port}/?Action=connect&DBUser={user}")))
            }
            _ => return Err(SettingError::new("this service takes no token of AWS").at("type")),
        };
        Ok(Self { chain: Chain::for_host(auth, host), database })
    }
}

#[async_trait]
impl Issuer<Token> for Presigner {
    fn label(&self) -> String {
        LABEL.into()
    }

    async fn fetch(&self) -> Issued {
        let region = region(&self.chain).await?;
        let (keys, keys_expire_at) = self.chain.fetch().await?;
        let expires_at = keys_expire_at.into_iter().chain([SystemTime::now() + TOKEN_LIFE]).min();
        let msk = format!("kafka.{region}.amazonaws.com/?Action=kafka-cluster%3AConnect");
        let (service, mut text) =
            self.database.clone().map_or(("kafka-cluster", msk), |url| ("rds-db", url));
        let mut settings = SigningSettings::default();
        settings.signature_location = SignatureLocation::QueryParams;
        settings.expires_in = Some(TOKEN_LIFE);
        let request = ("GET", &*format!("https://{text}"), &[][..]);
        let mut parameters = signature(keys, (&region, service), settings, request)?.into_parts().1;
        // As Amazon's other signers order them.
        parameters.sort_by_key(|(name, _)| *name == "X-Amz-Signature");
        for (name, value) in parameters {
            text += &format!("&{name}={}", utf8_percent_encode(&value, ESCAPED));
        }
        if self.database.is_none() {
            let agent = concat!("forebay%2F", env!("CARGO_PKG_VERSION"));
            text = BASE64_URL_SAFE_NO_PAD.encode(format!("https://{text}&User-Agent={agent}"));
        }
        Token::issued(&text, expires_at, LABEL)
    }

    fn files(&self) -> Vec<PathBuf> {
        self.chain.files()
    }
}

/// Signs the requests to a catalog.
pub(crate) struct RequestSigner {
    chain: Chain,
    region: tokio::sync::OnceCell<String>,
    service: String,
    keys: Keys,
}

impl RequestSigner {
    pub fn new(auth: &AuthSettings, host: &str) -> Self {
        let named = ["glue", "s3tables"]
            .into_iter()
            .find(|name| host.split('.').any(|label| label.trim_end_matches("-fips") == *name));
        // An API gateway is what Iceberg's own clients assume.
        let service = auth.signing_name.as_deref().or(named).unwrap_or("execute-api").to_owned();
        let chain = Chain::for_host(auth, host);
        Self { keys: Keys::new(chain.clone()), chain, region: Default::default(), service }
    }

    pub fn keys_and_region(&self) -> (Keys, Option<String>) {
        (self.keys.clone(), self.chain.auth.region.clone())
    }

    /// Gives what of the request is secret.
    pub async fn sign(&self, request: &mut Request) -> Result<Vec<String>, Fault> {
        let region = self.region.get_or_try_init(|| region(&self.chain)).await?;
        let keys = self.keys.get().await?;
        let secrets = Vec::from_iter(keys.session_token().map(String::from));
        let mut settings = SigningSettings::default();
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        let body = request.body().and_then(|it| it.as_bytes()).unwrap_or_default();
        let parts = (request.method().as_str(), request.url().as_str(), body);
        for header in signature(keys, (region, &self.service), settings, parts)?.into_parts().0 {
            let mut value = HeaderValue::try_from(header.value()).map_err(unsignable)?;
            value.set_sensitive(true);
            request.headers_mut().insert(header.name(), value);
        }
        Ok(secrets)
    }
}
