//! A table's folder, reached with the credentials that its catalog vends or else the config's.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use forebay_auth::aws::Keys;
use forebay_core::Fault;
use forebay_core::settings::{Secret, Settings};
use serde_json::json;

use super::replies::TableReply;
use crate::folder::open_store;
use crate::lake::names::is_inside;
use crate::{Folder, LocalFolder};

/// The catalog's names for them, and the client's.
const S3_KEYS: [(&str, &str); 3] = [
    ("s3.access-key-id", "access_key_id"),
    ("s3.secret-access-key", "secret_access_key"),
    ("s3.session-token", "session_token"),
];
const OWN_CREDENTIALS: [&str; 7] = [
    "access_key_id",
    "access_key",
    "connection_string",
    "sas_key",
    "client_id",
    "service_account",
    "service_account_key",
];

#[derive(Default)]
pub(super) struct Storage {
    pub(super) options: BTreeMap<String, Secret>,
    pub(super) instance_credentials: bool,
    /// Whether the catalog runs on this machine. No other may name a folder of its disk.
    pub(super) is_local: bool,
    /// What signs the requests to a catalog of AWS's. It serves for S3 when there are no other keys.
    pub(super) keys: Option<Keys>,
    pub(super) region: Option<String>,
}

/// A path without its scheme, which writers spell in several ways.
fn unprefixed(path: &str) -> &str {
    path.split_once(":/").map_or(path, |it| it.1).trim_matches('/')
}

/// A path's name below the table's location, or else the whole path.
pub(super) fn name_in(location: &str, path: &str) -> String {
    let below =
        unprefixed(path).strip_prefix(unprefixed(location)).and_then(|it| it.strip_prefix('/'));
    below.filter(|it| is_inside(it)).unwrap_or(path).to_owned()
}

impl Storage {
    pub(super) fn folder(
        &self,
        location: &str,
        reply: &TableReply,
    ) -> Result<Arc<dyn Folder>, Fault> {
        let unusable =
            |why: &str| Fault::halt(format!("cannot use the table's location {location}: {why}"));
        let scheme = location.split_once(":/").map_or("file", |it| it.0);
        if scheme == "file" {
            return match self.is_local {
                true => Ok(Arc::new(LocalFolder::new(format!("/{}", unprefixed(location))))),
                false => Err(unusable(
                    "it is on a disk, and the catalog is on another machine; give it a warehouse in an object store",
                )),
            };
        }
        let (authority, folder) =
            unprefixed(location).split_once('/').unwrap_or((unprefixed(location), ""));
        let (url, options) = self
            .options_for(scheme, authority, &config_for(location, reply))
            .ok_or_else(|| unusable("Forebay writes only to S3, GCS and Azure Blob"))?;
        let keys = self.keys.clone().filter(|_| !options.contains_key("access_key_id"));
        let table = json!({"url": url, "options": options, "instance_credentials": self.instance_credentials});
        open_store(&Settings::from_json(table), keys, folder)
            .map_err(|error| unusable(&error.to_string()))
    }

    /// The URL and options of a `store` connection.
    fn options_for(
        &self,
        scheme: &str,
        authority: &str,
        config: &HashMap<String, String>,
    ) -> Option<(String, BTreeMap<String, String>)> {
        let given = |key: &str| config.get(key).cloned();
        let (mut place, mut keys) = (Vec::new(), Vec::new());
        let url = match scheme {
            "s3" | "s3a" | "s3n" => {
                keys.extend(S3_KEYS.map(|(theirs, ours)| (ours, given(theirs))));
                let region = given("s3.region").or_else(|| given("client.region"));
                let region = region.or_else(|| self.region.clone());
                place.push((
                    "region",
                    region
                        .filter(|it| it.chars().all(|it| it.is_ascii_alphanumeric() || it == '-')),
                ));
                // The machine's own credentials never go to a host that only the catalog has named.
                let has_keys = keys[0].1.is_some()
                    || OWN_CREDENTIALS.iter().any(|it| self.options.contains_key(*it));
                place.push(("endpoint", given("s3.endpoint").filter(|_| has_keys)));
                format!("s3://{authority}")
            }
            "gs" | "gcs" => {
                keys.push(("bearer_token", given("gcs.oauth2.token")));
                format!("gs://{authority}")
            }
            "abfs" | "abfss" | "wasb" | "wasbs" => {
                let (container, host) = authority.split_once('@')?;
                let account = host
                    .split('.')
                    .next()
                    .filter(|it| it.chars().all(|it| it.is_ascii_alphanumeric()))?;
                place.push(("account_name", Some(account.to_owned())));
                keys.push((
                    "sas_key",
                    [host, account].iter().find_map(|it| given(&format!("adls.sas-token.{it}"))),
                ));
                format!("az://{container}")
            }
            _ => return None,
        };
        let present = |pairs: Vec<(&'static str, Option<String>)>| {
            pairs.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)))
        };
        let mut options: BTreeMap<_, _> = present(place).collect();
        // Credentials of two origins are never mixed.
        if !OWN_CREDENTIALS.iter().any(|it| self.options.contains_key(*it)) {
            options.extend(present(keys));
        }
        options.extend(
            self.options.iter().map(|(key, value)| (key.clone(), value.expose().to_owned())),
        );
        Some((url, options))
    }
}

/// The table's `config`, with the credentials for the longest prefix of its location.
fn config_for(location: &str, reply: &TableReply) -> HashMap<String, String> {
    let mut config = reply.config.clone().unwrap_or_default();
    let covering = reply
        .storage_credentials
        .iter()
        .flatten()
        .filter(|it| format!("{location}/").starts_with(&it.prefix));
    config.extend(
        covering.max_by_key(|it| it.prefix.len()).into_iter().flat_map(|it| it.config.clone()),
    );
    config
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(scheme: &str, authority: &str, config: serde_json::Value) -> serde_json::Value {
        let storage = Storage { instance_credentials: true, ..Storage::default() };
        json!(storage.options_for(scheme, authority, &serde_json::from_value(config).unwrap()))
    }

    #[test]
    fn each_clouds_vended_credentials_reach_its_client() {
        let sas = json!({"adls.sas-token.acme.dfs.core.windows.net": "sig"});
        assert_eq!(
            options("abfss", "lake@acme.dfs.core.windows.net", sas),
            json!(["az://lake", {"account_name": "acme", "sas_key": "sig"}])
        );
        assert_eq!(
            options("gs", "lake", json!({"gcs.oauth2.token": "t"})),
            json!(["gs://lake", {"bearer_token": "t"}])
        );
    }

    #[test]
    fn a_catalog_cannot_send_the_machines_credentials_to_a_host_of_its_own() {
        let config = json!({"s3.endpoint": "http://127.0.0.1:1", "s3.region": "x.example/"});
        assert_eq!(options("s3", "lake", config), json!(["s3://lake", {}]));
    }

    #[test]
    fn a_path_is_below_its_location_however_the_scheme_is_spelt() {
        assert_eq!(name_in("file:///w/t", "file:/w/t/data/a"), "data/a");
        assert_eq!(name_in("s3://b/t", "s3a://b/t2/a"), "s3a://b/t2/a");
    }
}
