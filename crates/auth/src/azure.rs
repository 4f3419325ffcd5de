//! Entra ID through Microsoft's library: by a secret, a workload identity or a managed identity.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use azure_core::credentials::TokenCredential;
use azure_core::error::{Error, ErrorKind};
use azure_core::http::headers::Headers;
use azure_core::http::{
    AsyncRawResponse, Body, ClientOptions, HttpClient, Method, Request, RetryOptions, StatusCode,
    Transport,
};
use azure_identity::{
    ClientAssertionCredentialOptions, ClientSecretCredential, ClientSecretCredentialOptions,
    ManagedIdentityCredential, ManagedIdentityCredentialOptions, UserAssignedId,
    WorkloadIdentityCredential, WorkloadIdentityCredentialOptions,
};
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::{Cause, Fault, network};
use url::form_urlencoded;

use crate::oauth::{TokenEndpoint, form_encoded};
use crate::renewal::Issuer;
use crate::token::{Issued, Rotating};
use crate::{Audience, AuthSettings, Token};

pub(crate) struct Entra {
    identity: Identity,
    scope: String,
    tls: TlsSettings,
}

enum Identity {
    Secret { tenant_id: String, client_id: String, secret: Rotating },
    Workload { tenant_id: String, client_id: String, token_file: PathBuf },
    Managed { client_id: Option<String> },
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|it| !it.is_empty())
}

impl Entra {
    pub fn new(
        auth: &AuthSettings,
        audience: Audience,
        table: &Settings,
    ) -> Result<Self, SettingError> {
        let tenant_id = auth.tenant_id.clone().or_else(|| variable("AZURE_TENANT_ID"));
        let client_id = auth.client_id.clone().or_else(|| variable("AZURE_CLIENT_ID"));
        let in_environment = || Some(Rotating::Text(Secret::new(variable("AZURE_CLIENT_SECRET")?)));
        let secret = auth.client_secret.clone().or_else(in_environment);
        let tenant = || auth.required("tenant_id", &tenant_id).cloned();
        let client = || auth.required("client_id", &client_id).cloned();
        let identity = match (secret, variable("AZURE_FEDERATED_TOKEN_FILE").map(PathBuf::from)) {
            (Some(secret), _) => {
                Identity::Secret { tenant_id: tenant()?, client_id: client()?, secret }
            }
            (None, Some(token_file)) => {
                Identity::Workload { tenant_id: tenant()?, client_id: client()?, token_file }
            }
            (None, None) => Identity::Managed { client_id },
        };
        let scope = auth.scope.clone().or_else(|| audience.azure_scope());
        let scope = auth.required("scope", &scope)?.clone();
        Ok(Self { identity, scope, tls: auth.tls.clone().unwrap_or_default().checked(table)? })
    }

    /// A new one for each token, since it would keep its secret and its token for itself.
    fn credential(&self) -> azure_core::Result<Arc<dyn TokenCredential>> {
        let client_options = ClientOptions {
            transport: Some(Transport::new(Arc::new(Client(self.tls.clone())))),
            retry: RetryOptions::none(),
            ..ClientOptions::default()
        };
        Ok(match &self.identity {
            Identity::Secret { tenant_id, client_id, secret } => {
                let secret = secret.read().map_err(wrapped)?.expose().to_owned().into();
                let options = ClientSecretCredentialOptions { client_options };
                ClientSecretCredential::new(tenant_id, client_id.clone(), secret, Some(options))?
            }
            Identity::Workload { tenant_id, client_id, token_file } => {
                WorkloadIdentityCredential::new(Some(WorkloadIdentityCredentialOptions {
                    credential_options: ClientAssertionCredentialOptions { client_options },
                    client_id: Some(client_id.clone()),
                    tenant_id: Some(tenant_id.clone()),
                    token_file_path: Some(token_file.clone()),
                }))?
            }
            Identity::Managed { client_id } => {
                let user_assigned_id = client_id.clone().map(UserAssignedId::ClientId);
                let options = ManagedIdentityCredentialOptions { user_assigned_id, client_options };
                ManagedIdentityCredential::new(Some(options))?
            }
        })
    }
}

#[async_trait]
impl Issuer<Token> for Entra {
    fn label(&self) -> String {
        match self.identity {
            Identity::Managed { .. } => "the issuer of this machine's managed identity".into(),
            _ => "the issuer Entra ID".into(),
        }
    }

    async fn fetch(&self) -> Issued {
        let scopes = Vec::from_iter(self.scope.split_whitespace());
        let asked = async { self.credential()?.get_token(&scopes, None).await };
        let token = asked.await.map_err(|error| {
            let ours = network::causes(&error).find_map(|it| it.downcast_ref::<Fault>());
            let mut fault = ours.cloned().unwrap_or_else(|| {
                // A parser's words could quote the token.
                let is_parsing = network::causes(&error).any(|it| it.is::<serde_json::Error>());
                let why = if is_parsing { "its answer has none".into() } else { error.to_string() };
                let why = why.lines().next().unwrap_or_default();
                Fault::halt(format!(
                    "cannot get a token from {}: {why}; check `auth`",
                    self.label()
                ))
                .because(Cause::Credentials)
            });
            if matches!(self.identity, Identity::Managed { .. }) {
                fault.message += "; the managed identity is used, as there is no `client_secret`";
            }
            fault
        })?;
        Token::issued(token.token.secret(), Some(token.expires_on.into()), &self.label())
    }

    fn files(&self) -> Vec<PathBuf> {
        match &self.identity {
            Identity::Secret { secret, .. } => Vec::from_iter(secret.file()),
            // It is swapped often, and read for each token.
            Identity::Workload { .. } | Identity::Managed { .. } => Vec::new(),
        }
    }
}

fn wrapped(fault: Fault) -> Error {
    Error::with_error(ErrorKind::Other, fault, "")
}

/// Sends the library's requests with our TLS, and words a refusal as that of any issuer.
#[derive(Debug)]
struct Client(TlsSettings);

#[async_trait]
impl HttpClient for Client {
    async fn execute_request(&self, theirs: &Request) -> azure_core::Result<AsyncRawResponse> {
        let endpoint = TokenEndpoint::new(theirs.url().clone(), self.0.clone());
        let is_post = theirs.method() == Method::Post;
        let method = if is_post { reqwest::Method::POST } else { reqwest::Method::GET };
        let (mut request, mut secrets) = (endpoint.request(method).map_err(wrapped)?, Vec::new());
        secrets.extend(variable("IDENTITY_HEADER"));
        for (name, value) in theirs.headers().iter() {
            request = request.header(name.as_str(), value.as_str());
        }
        if let (true, Body::Bytes(form)) = (is_post, theirs.body()) {
            let is_secret = |name: &str| matches!(name, "client_secret" | "client_assertion");
            let found = form_urlencoded::parse(form).filter(|(name, _)| is_secret(name));
            secrets.extend(found.flat_map(|(_, value)| [form_encoded(&value), value.into()]));
            request = request.body(form.clone());
        }
        let reply = endpoint.send(request).await.map_err(wrapped)?;
        endpoint.check(&reply, &secrets).map_err(wrapped)?;
        Ok(AsyncRawResponse::from_bytes(StatusCode::Ok, Headers::new(), reply.body))
    }
}
