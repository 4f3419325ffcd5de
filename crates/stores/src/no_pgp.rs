//! Stands in for OpenPGP in a build without the feature `pgp`.
//!
//! Reading a key fails, so no value of these types ever exists.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use forebay_core::settings::{Secret, SettingError};

fn missing_feature() -> SettingError {
    SettingError::new("this build of Forebay lacks OpenPGP")
        .help("build it with the Cargo feature `pgp`")
}

pub(crate) enum Recipients {}

pub(crate) enum Encryptor {}

pub enum PrivateKey {}

impl Recipients {
    pub(crate) fn read(_: &[PathBuf]) -> Result<Self, SettingError> {
        Err(missing_feature())
    }
}

impl Encryptor {
    pub(crate) fn new(recipients: Arc<Recipients>) -> io::Result<Self> {
        match *recipients {}
    }

    pub(crate) fn encrypt(&mut self, _: &[u8]) -> io::Result<Vec<u8>> {
        match *self {}
    }

    pub(crate) fn finish(self) -> io::Result<Vec<u8>> {
        match self {}
    }
}

impl PrivateKey {
    pub fn read(_: &Path, _: Option<Secret>) -> Result<Self, SettingError> {
        Err(missing_feature())
    }

    pub(crate) fn decrypt(&self, _: &[u8]) -> Result<Bytes, String> {
        match *self {}
    }
}
