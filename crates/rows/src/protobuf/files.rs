//! Compiles `.proto` text and descriptors, with `protox`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forebay_core::text;
use prost::Message;
use prost_reflect::prost_types::{FileDescriptorProto, FileDescriptorSet};
use prost_reflect::{DescriptorPool, FileDescriptor};
use protox::file::{File, FileResolver, GoogleFileResolver};
use protox::{Compiler, Error};

const MAX_FILE_BYTES: u64 = 64 << 20;
/// The parser recurses without a limit of its own.
const MAX_BRACES: usize = 64;
const ROOT: &str = "schema.proto";

/// Files that a registry knows by itself, so that schemas import them with no reference.
const COMMON: [(&str, &str); 8] = [
    (
        "confluent/meta.proto",
        "package confluent; import 'google/protobuf/descriptor.proto';
         message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
         extend google.protobuf.FileOptions { Meta file_meta = 1088; }
         extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
         extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
         extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
         extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }",
    ),
    (
        "confluent/type/decimal.proto",
        "package confluent.type; message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }",
    ),
    ("google/type/date.proto", "package google.type; message Date { int32 year = 1; int32 month = 2; int32 day = 3; }"),
    (
        "google/type/timeofday.proto",
        "package google.type; message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
    ("google/type/money.proto", "package google.type; message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }"),
    ("google/type/decimal.proto", "package google.type; message Decimal { string value = 1; }"),
    ("google/type/latlng.proto", "package google.type; message LatLng { double latitude = 1; double longitude = 2; }"),
    (
        "google/type/interval.proto",
        "package google.type; import 'google/protobuf/timestamp.proto';
         message Interval { google.protobuf.Timestamp start_time = 1; google.protobuf.Timestamp end_time = 2; }",
    ),
];

#[derive(Default)]
struct Files {
    given: HashMap<String, File>,
    folders: Vec<PathBuf>,
}

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, Error> {
        if let Ok(file) = GoogleFileResolver::new().open_file(name) {
            return Ok(file);
        }
        if let Some(file) = self.given.get(name) {
            return Ok(file.clone());
        }
        // An import must not be a way to read any other file.
        let is_plain = name.ends_with(".proto")
            && name.split('/').all(|it| !matches!(it, "" | ".."))
            && !name.contains('\\');
        let mut paths = self.folders.iter().map(|folder| folder.join(name));
        if let Some(path) = paths.find(|it| is_plain && it.is_file()) {
            let file = read(&path).and_then(|bytes| parse_bytes(name, &bytes));
            return file.map_err(|why| Error::new(std::io::Error::other(format!("{name}: {why}"))));
        }
        let (_, text) =
            COMMON.iter().find(|it| it.0 == name).ok_or_else(|| Error::file_not_found(name))?;
        File::from_source(name, &format!("syntax = 'proto3'; {text}"))
    }
}

impl Files {
    fn compile(self, names: &[String]) -> Result<DescriptorPool, Error> {
        let mut compiler = Compiler::with_file_resolver(self);
        Ok(compiler.open_files(names)?.descriptor_pool())
    }
}

/// Only the debug form has the file, line and column.
fn explain(error: &Error) -> String {
    format!("{error:?}")
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    if std::fs::metadata(path).map_err(|error| error.to_string())?.len() > MAX_FILE_BYTES {
        return Err("it is larger than 64 MiB".into());
    }
    std::fs::read(path).map_err(|error| error.to_string())
}

fn parse_bytes(name: &str, bytes: &[u8]) -> Result<File, String> {
    parse(name, &text::decode_file(bytes).map_err(|why| format!("it {why}"))?)
}

fn parse(name: &str, text: &str) -> Result<File, String> {
    let mut depths = text.bytes().scan(0_usize, |depth, byte| {
        *depth = (*depth + usize::from(byte == b'{')).saturating_sub(usize::from(byte == b'}'));
        Some(*depth)
    });
    if depths.any(|depth| depth > MAX_BRACES) {
        return Err(format!("it is nested deeper than {MAX_BRACES} levels"));
    }
    if text.lines().any(|line| line.replace(' ', "").starts_with("edition=")) {
        return Err(
            "it uses an edition, and only `syntax = \"proto2\"` and \"proto3\" are read".into()
        );
    }
    File::from_source(name, text).map_err(|error| explain(&error))
}

/// The files that a `.proto` or a descriptor set holds itself, after compiling them with their imports.
pub(super) fn load(path: &Path, mut folders: Vec<PathBuf>) -> Result<Vec<FileDescriptor>, String> {
    let (bytes, mut files) = (read(path)?, Files::default());
    if path.extension().is_some_and(|it| it.eq_ignore_ascii_case("proto")) {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (file, folder) = (parse_bytes(&name, &bytes)?, path.parent().unwrap_or(Path::new("")));
        // By custom, `shop/v1/order.proto` has the package `shop.v1`, and imports start above that.
        let package: PathBuf = file.file_descriptor_proto().package().split('.').collect();
        let root =
            folder.ancestors().nth(package.iter().count()).filter(|_| folder.ends_with(&package));
        folders.splice(0..0, root.into_iter().chain([folder]).map(Path::to_owned));
        files.given.insert(name, file);
    } else {
        let set = FileDescriptorSet::decode(&bytes[..]).ok().filter(|it| !it.file.is_empty());
        let set = set.ok_or("it is no descriptor set, and its name does not end in `.proto`")?;
        files.given.extend(
            set.file
                .into_iter()
                .map(|it| (it.name().to_owned(), File::from_file_descriptor_proto(it))),
        );
    }
    let mut names: Vec<_> = files.given.keys().cloned().collect();
    names.sort();
    let pool = Files { folders, ..files }.compile(&names).map_err(|error| {
        match error.is_file_not_found() {
            true => format!(
                "{}; add the folder that it starts from to `protobuf.import_paths`",
                explain(&error)
            ),
            false => explain(&error),
        }
    })?;
    Ok(names.iter().filter_map(|name| pool.get_file_by_name(name)).collect())
}

/// A registry's schema, with those that it refers to by name. Each is text, or a descriptor in base64.
pub(crate) fn compile(
    schema: &str,
    references: &[(String, String)],
) -> Result<FileDescriptor, String> {
    let mut files = Files::default();
    for (name, text) in references.iter().map(|it| (&it.0[..], &it.1[..])).chain([(ROOT, schema)]) {
        let bytes = BASE64_STANDARD.decode(text).ok();
        let file = match bytes.and_then(|it| FileDescriptorProto::decode(&it[..]).ok()) {
            Some(file) => File::from_file_descriptor_proto(FileDescriptorProto {
                name: Some(name.into()),
                ..file
            }),
            None => parse(name, text)?,
        };
        files.given.insert(name.to_owned(), file);
    }
    let pool = files.compile(&[ROOT.into()]).map_err(|error| explain(&error))?;
    pool.get_file_by_name(ROOT).ok_or_else(|| "it has no file".into())
}
