//! Internal to Forebay: the `auth` table, and the tokens and keys that it stands for.
//!
//! - A connector names its [`Audience`], and asks its [`Tokens`] at each use. They are cached,
//!   renewed at half their life, and fetched again when a file that they come from changes.
//! - Trouble with an issuer is a [`Fault`](forebay_core::Fault) that names the issuer, and never
//!   the service. It shows only once the last token has expired.
//! - No error holds a token or a secret.

mod audience;
#[cfg(feature = "aws")]
pub mod aws;
#[cfg(feature = "azure")]
mod azure;
#[cfg(feature = "google")]
mod google;
mod oauth;
mod renewal;
mod settings;
mod signer;
mod token;

pub use audience::Audience;
pub use renewal::Renewed;
pub use settings::{AuthSettings, AuthType, uses_machine_credentials};
pub use signer::Signer;
pub use token::{Rotating, Token, Tokens};
