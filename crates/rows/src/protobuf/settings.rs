//! A consumer's `protobuf` table.

use std::path::PathBuf;
use std::sync::Arc;

use forebay_core::access::Access;
use forebay_core::settings::{SettingError, Settings};
use prost_reflect::{FileDescriptor, MessageDescriptor};

use super::{Plan, ProtobufParser, files};
use crate::registry::{Language, Registry, with_registry_keys};

with_registry_keys! {
    pub struct ProtobufSettings {
        /// A `.proto` file, or a descriptor set.
        #[schemars(transform = Access::Path)]
        schema_file: Option<PathBuf>,
        /// The message's type in that file, such as `shop.Order`. It may be left out if there is one.
        #[schemars(transform = Access::Plain)]
        message: Option<String>,
        /// The folders from which imports start, beside the file's own and the config's.
        #[serde(default)]
        #[schemars(transform = Access::Path)]
        import_paths: Vec<PathBuf>,
    }
}

pub(crate) fn parser(options: &Settings) -> Result<(ProtobufParser, Registry), SettingError> {
    let settings: ProtobufSettings = options.parse()?;
    let mut registry = Registry::new(options, Language::Protobuf)?;
    let Some(path) = &settings.schema_file else {
        return match ["message", "import_paths"]
            .into_iter()
            .find(|it| options.table.contains_key(*it))
        {
            Some(key) => Err(SettingError::new(format!(
                "`{key}` has no use without `schema_file`"
            ))
            .help("add `schema_file`, or remove it: with a registry, each message names its type")
            .at(key)),
            None => Ok((ProtobufParser::default(), registry)),
        };
    };
    let path = options.resolve(path);
    let mut folders: Vec<_> = settings.import_paths.iter().map(|it| options.resolve(it)).collect();
    folders.push(options.resolve(""));
    let files = files::load(&path, folders).map_err(|why| {
        SettingError::new(format!("{} cannot be used as a Protobuf schema: {why}", path.display()))
            .at("schema_file")
    })?;
    let message = choose(&files, settings.message.as_deref())?;
    registry.has_schema_file = true;
    Ok((
        ProtobufParser { given: Some(Arc::new(Plan::new(message))), ..ProtobufParser::default() },
        registry,
    ))
}

fn choose(files: &[FileDescriptor], name: Option<&str>) -> Result<MessageDescriptor, SettingError> {
    let own = files
        .iter()
        .filter(|it| !it.name().starts_with("google/"))
        .flat_map(FileDescriptor::messages);
    let own: Vec<_> = own.collect();
    let Some(name) = name.map(|it| it.trim_start_matches('.')) else {
        let names: Vec<_> = own.iter().take(20).map(MessageDescriptor::full_name).collect();
        return match &own[..] {
            [only] => Ok(only.clone()),
            [] => Err(SettingError::new("the file has no message").at("schema_file")),
            _ => Err(SettingError::new("the file has several messages")
                .help(format!("set `message` to one of {}", names.join(", ")))
                .at("schema_file")),
        };
    };
    let all: Vec<_> = files.iter().take(1).flat_map(|it| it.parent_pool().all_messages()).collect();
    let by_short_name: Vec<_> = own.iter().filter(|it| it.name() == name).collect();
    match (all.iter().find(|it| it.full_name() == name), &by_short_name[..]) {
        (Some(message), _) | (None, &[message]) => Ok(message.clone()),
        _ => Err(SettingError::unknown(
            "message",
            name,
            own.iter().map(MessageDescriptor::full_name),
        )
        .at("message")),
    }
}
