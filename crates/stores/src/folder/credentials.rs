//! A store's credentials where its client would not find or renew them by itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use forebay_auth::Tokens;
use forebay_auth::aws::Keys;
use forebay_core::Fault;
use forebay_core::settings::{Secret, SettingError};
use object_store::aws::AwsCredential;
use object_store::azure::AzureCredential;
use object_store::gcp::GcpCredential;
use object_store::{CredentialProvider, Error};

#[derive(Debug)]
pub(super) struct Aws(pub Keys);

#[derive(Debug)]
pub(super) struct Google(pub Tokens);

#[derive(Debug)]
pub(super) struct Azure(pub Tokens);

fn of_issuer(fault: Fault) -> Error {
    Error::Generic { store: "auth", source: fault.into() }
}

#[async_trait]
impl CredentialProvider for Aws {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> Result<Arc<AwsCredential>, Error> {
        let keys = self.0.get().await.map_err(of_issuer)?;
        Ok(Arc::new(AwsCredential {
            key_id: keys.access_key_id().into(),
            secret_key: keys.secret_access_key().into(),
            token: keys.session_token().map(String::from),
        }))
    }
}

#[async_trait]
impl CredentialProvider for Google {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> Result<Arc<GcpCredential>, Error> {
        let token = self.0.get().await.map_err(of_issuer)?;
        Ok(Arc::new(GcpCredential { bearer: token.expose().into() }))
    }
}

#[async_trait]
impl CredentialProvider for Azure {
    type Credential = AzureCredential;

    async fn get_credential(&self) -> Result<Arc<AzureCredential>, Error> {
        let token = self.0.get().await.map_err(of_issuer)?;
        Ok(Arc::new(AzureCredential::BearerToken(token.expose().into())))
    }
}

/// The client's options that a storage account's connection string stands for.
pub(super) fn options_in(
    connection_string: &Secret,
) -> Result<BTreeMap<String, Secret>, SettingError> {
    let parts = connection_string.expose().split(';').filter_map(|part| part.split_once('='));
    let parts = BTreeMap::from_iter(parts.map(|it| (it.0.trim().to_lowercase(), it.1.trim())));
    let part = |name: &str| parts.get(name).filter(|it| !it.is_empty()).map(|it| (*it).to_owned());
    let by_suffix = || {
        let (scheme, suffix) = (part("defaultendpointsprotocol"), part("endpointsuffix")?);
        let scheme = scheme.unwrap_or("https".into());
        Some(format!("{scheme}://{}.blob.{suffix}", part("accountname")?))
    };
    let endpoint = part("blobendpoint").or_else(by_suffix);
    // A string with a signature names the account only in its endpoint.
    let in_endpoint =
        || Some(endpoint.as_ref()?.split_once("://")?.1.split('.').next()?.to_owned());
    let keys = [
        ("access_key", part("accountkey")),
        ("sas_key", part("sharedaccesssignature")),
        (
            "use_emulator",
            part("usedevelopmentstorage").filter(|it| it.eq_ignore_ascii_case("true")),
        ),
    ];
    if keys.iter().all(|it| it.1.is_none()) {
        return Err(SettingError::new("this has no `AccountKey` or `SharedAccessSignature`")
            .help("copy it from Access keys in the Azure portal"));
    }
    let account = part("accountname").or_else(in_endpoint);
    let endpoint = endpoint.map(|it| it.trim_end_matches('/').to_owned());
    let all = keys.into_iter().chain([("account_name", account), ("endpoint", endpoint)]);
    Ok(all.filter_map(|(name, value)| Some((name.to_owned(), Secret::new(value?)))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_connection_string_of_the_portal_gives_its_account_key_and_endpoint() {
        for (text, expected) in [
            (
                "DefaultEndpointsProtocol=https;AccountName=acme;AccountKey=a2V5==;\
                 EndpointSuffix=core.usgovcloudapi.net\n",
                "access_key=a2V5== account_name=acme endpoint=https://acme.blob.core.usgovcloudapi.net",
            ),
            (
                "BlobEndpoint=https://acme.blob.core.windows.net/;SharedAccessSignature=sv=1&sig=x",
                "account_name=acme endpoint=https://acme.blob.core.windows.net sas_key=sv=1&sig=x",
            ),
            ("UseDevelopmentStorage=true", "use_emulator=true"),
        ] {
            let options = options_in(&Secret::new(text)).unwrap();
            let options = options.iter().map(|(name, value)| format!("{name}={}", value.expose()));
            assert_eq!(Vec::from_iter(options).join(" "), expected);
        }
        // The machine's own key would be sent to that endpoint.
        assert!(options_in(&Secret::new("BlobEndpoint=https://a.example")).is_err());
    }
}
