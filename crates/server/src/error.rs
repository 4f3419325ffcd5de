//! The one shape of every refusal and failure.

use std::fmt::Display;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use forebay_core::Fault;
use forebay_core::settings::SettingError;
use forebay_node::Failure;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct ApiError {
    #[serde(skip)]
    pub status: StatusCode,
    /// What went wrong, and the remedy.
    pub error: String,
    /// The dotted path of the value at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, error: impl Display) -> Self {
        Self { status, error: error.to_string(), field: None }
    }

    pub fn invalid(error: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }

    /// The error's path becomes the field.
    pub fn of_setting(status: StatusCode, mut error: SettingError) -> Self {
        let path = std::mem::take(&mut error.path);
        Self::new(status, error).field(path.join("."))
    }

    pub fn refused(error: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, error)
    }

    pub fn not_found(error: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, error)
    }

    pub fn conflict(error: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, error)
    }

    /// A broker or a database failed, not Forebay.
    pub fn unreachable(fault: Fault) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, fault)
    }

    /// An empty path is no field.
    #[must_use]
    pub fn field(self, path: impl Into<String>) -> Self {
        Self { field: Some(path.into()).filter(|path| !path.is_empty()), ..self }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::SERVICE_UNAVAILABLE => Some([(header::RETRY_AFTER, "1")]),
            _ => None,
        };
        (self.status, advice, axum::Json(self)).into_response()
    }
}

impl<E: Into<Failure>> From<E> for ApiError {
    fn from(error: E) -> Self {
        match error.into() {
            failure @ Failure::Usage(_) => Self::invalid(failure),
            // Its quoted line and marks are laid out for a terminal.
            failure @ Failure::Setting(_) => Self::invalid(failure.in_one_line()),
            failure => Self::new(StatusCode::INTERNAL_SERVER_ERROR, failure),
        }
    }
}
