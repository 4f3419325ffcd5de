//! OpenPGP for change log files. Clear text only ever passes through memory.
//!
//! Files use the version 1 integrity-protected packet with AES-256, which every GnuPG reads.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use ::pgp::composed::{Deserializable, Message, MessageBuilder, SignedPublicKey, SignedSecretKey};
use ::pgp::crypto::sym::SymmetricKeyAlgorithm;
use ::pgp::packet::{PublicKey, PublicSubkey, Signature, SignatureType};
use ::pgp::types::{KeyDetails, Password, Timestamp};
use bytes::Bytes;
use forebay_core::settings::{Secret, SettingError};
use forebay_core::text::UTF_8;
use parking_lot::Mutex;

/// The public keys that a file is encrypted to.
pub(crate) struct Recipients(Vec<Recipient>);

enum Recipient {
    Primary(PublicKey),
    Subkey(PublicSubkey),
}

fn read_keys<Key: Deserializable>(path: &Path, noun: &str) -> Result<Vec<Key>, SettingError> {
    let content = std::fs::read(path)
        .map_err(|error| SettingError::new(format!("cannot read {}: {error}", path.display())))?;
    let mut keys = Vec::new();
    let parsed = blocks_of(content).iter().try_for_each(|block| {
        Key::from_reader_many(&block[..])?.0.try_for_each(|key| key.map(|key| keys.push(key)))
    });
    // The parser's error is not shown, since it could quote a private key.
    if parsed.is_err() || keys.is_empty() {
        let flag = if noun == "public" { "--export" } else { "--export-secret-keys" };
        return Err(SettingError::new(format!("{} holds no OpenPGP {noun} key", path.display()))
            .help(format!("make the file with `gpg {flag} --armor NAME`")));
    }
    Ok(keys)
}

/// Each armoured block of a file, or else the whole file. The parser would stop after the first
/// block, and takes neither stray spaces nor the UTF-16 that PowerShell's `>` writes.
fn blocks_of(content: Vec<u8>) -> Vec<Vec<u8>> {
    const BEGIN: &str = "-----BEGIN PGP ";
    // Armour is ASCII apart from its comments, so a replaced character cannot change a key.
    let text = UTF_8.decode(&content).0.replace("\r\n", "\n");
    let tidy = |block: &str| {
        let lines: Vec<_> = block.split(['\n', '\r']).map(str::trim).collect();
        format!("{BEGIN}{}\n", lines.join("\n")).into_bytes()
    };
    if text.contains(BEGIN) { text.split(BEGIN).skip(1).map(tidy).collect() } else { vec![content] }
}

impl Recipients {
    pub(crate) fn read(paths: &[PathBuf]) -> Result<Self, SettingError> {
        let mut recipients = Vec::new();
        for (index, path) in paths.iter().enumerate() {
            for key in read_keys(path, "public").map_err(|error| error.at(index))? {
                recipients.push(encryption_key(&key).ok_or_else(|| {
                    SettingError::new(format!(
                        "the key {} in {} cannot encrypt: it is expired, revoked or for signing only",
                        key.fingerprint(),
                        path.display()
                    ))
                    .help("renew it, or add a subkey with `gpg --quick-add-key KEY cv25519 encr`")
                    .at(index)
                })?);
            }
        }
        if recipients.is_empty() {
            return Err(SettingError::new("this names no key").help("list public key files here"));
        }
        Ok(Self(recipients))
    }

    fn encrypt(&self, clear: impl Read, encrypted: impl Write) -> pgp::errors::Result<()> {
        let mut random = rand::thread_rng();
        let mut message = MessageBuilder::from_reader("", clear)
            .seipd_v1(&mut random, SymmetricKeyAlgorithm::AES256);
        for recipient in &self.0 {
            match recipient {
                Recipient::Primary(key) => message.encrypt_to_key(&mut random, key)?,
                Recipient::Subkey(key) => message.encrypt_to_key(&mut random, key)?,
            };
        }
        message.to_writer(random, encrypted)
    }
}

/// The newest part of `key` that its owner has marked for encryption, and that is still valid.
fn encryption_key(key: &SignedPublicKey) -> Option<Recipient> {
    let (primary, details) = (&key.primary_key, &key.details);
    let by_owner = details.users.iter().flat_map(|user| {
        user.signatures.iter().filter(|signature| {
            signature.verify_certification(primary, pgp::types::Tag::UserId, &user.id).is_ok()
        })
    });
    let direct = details.direct_signatures.iter().filter(|it| it.verify_key(primary).is_ok());
    let binding = by_owner.chain(direct).max_by_key(|signature| signed_at(signature))?;
    if !details.revocation_signatures.is_empty() || has_expired(primary, binding) {
        return None;
    }
    let subkeys = key.public_subkeys.iter().filter(|subkey| {
        let revokes = |it: &Signature| it.typ() == Some(SignatureType::SubkeyRevocation);
        let binding = subkey.signatures.iter().max_by_key(|signature| signed_at(signature));
        !subkey.signatures.iter().any(revokes)
            && subkey.verify_bindings(primary).is_ok()
            && binding.is_some_and(|it| encrypts(&subkey.key, it) && !has_expired(&subkey.key, it))
    });
    match subkeys.max_by_key(|subkey| subkey.key.created_at().as_secs()) {
        Some(subkey) => Some(Recipient::Subkey(subkey.key.clone())),
        None => encrypts(primary, binding).then(|| Recipient::Primary(primary.clone())),
    }
}

fn signed_at(signature: &Signature) -> Option<u32> {
    signature.created().map(Timestamp::as_secs)
}

fn encrypts(key: &impl KeyDetails, binding: &Signature) -> bool {
    let flags = binding.key_flags();
    key.algorithm().can_encrypt() && (flags.encrypt_storage() || flags.encrypt_comms())
}

fn has_expired(key: &impl KeyDetails, binding: &Signature) -> bool {
    let lifetime_s = binding.key_expiration_time().and_then(|lifetime| lifetime.as_secs());
    lifetime_s.is_some_and(|lifetime_s| {
        key.created_at().as_secs().saturating_add(lifetime_s) < Timestamp::now().as_secs()
    })
}

/// Encrypts one file as it is written. The library pulls its input, so it runs on a thread.
pub(crate) struct Encryptor {
    clear: io::PipeWriter,
    encrypted: SharedBytes,
    thread: JoinHandle<pgp::errors::Result<()>>,
}

#[derive(Clone, Default)]
struct SharedBytes(Arc<Mutex<Vec<u8>>>);

impl Write for SharedBytes {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Encryptor {
    pub(crate) fn new(recipients: Arc<Recipients>) -> io::Result<Self> {
        let (input, clear) = io::pipe()?;
        let encrypted = SharedBytes::default();
        let output = encrypted.clone();
        let thread = std::thread::Builder::new()
            .name("openpgp".to_owned())
            .spawn(move || recipients.encrypt(input, output))?;
        Ok(Self { clear, encrypted, thread })
    }

    /// Takes more of the file, and returns what has been encrypted since the last call.
    pub(crate) fn encrypt(&mut self, clear: &[u8]) -> io::Result<Vec<u8>> {
        self.clear.write_all(clear)?;
        Ok(std::mem::take(&mut *self.encrypted.0.lock()))
    }

    pub(crate) fn finish(self) -> io::Result<Vec<u8>> {
        drop(self.clear);
        let result = self.thread.join().map_err(|_| io::Error::other("its thread has died"))?;
        result.map_err(io::Error::other)?;
        Ok(std::mem::take(&mut *self.encrypted.0.lock()))
    }
}

/// Decrypts files.
pub struct PrivateKey {
    keys: Vec<SignedSecretKey>,
    passphrase: Option<Secret>,
}

impl PrivateKey {
    pub fn read(path: &Path, passphrase: Option<Secret>) -> Result<Self, SettingError> {
        Ok(Self { keys: read_keys(path, "private")?, passphrase })
    }

    /// The whole file, once its integrity has been checked.
    pub(crate) fn decrypt(&self, encrypted: &[u8]) -> Result<Bytes, String> {
        let passphrase = Password::from(self.passphrase.as_ref().map_or("", Secret::expose));
        let decrypted = Message::from_bytes(encrypted)
            .and_then(|it| it.decrypt_with_keys(vec![&passphrase], self.keys.iter().collect()))
            .and_then(Message::decompress)
            .and_then(|mut message| Ok(message.as_data_vec()?));
        decrypted.map(Bytes::from).map_err(|error| match error {
            pgp::errors::Error::MissingKey => {
                "it is not encrypted to this private key, or the passphrase is wrong".to_owned()
            }
            other => format!("it cannot be decrypted: {other}"),
        })
    }
}
