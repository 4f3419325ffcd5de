//! Lists the manager's files, so that the program embeds whatever is in the folder.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=manager");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    let mut entries = Vec::new();
    list(Path::new("manager"), "", &mut entries)?;
    entries.sort();
    fs::write(out.join("manager.rs"), format!("&[\n{}]", entries.concat()))
}

fn list(folder: &Path, prefix: &str, entries: &mut Vec<String>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let path = format!("{prefix}/{name}");
        if name.starts_with('.') || name == "node_modules" {
            continue;
        } else if entry.path().is_dir() {
            list(&entry.path(), &path, entries)?;
        } else {
            let file = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/manager", {path:?})"#);
            entries.push(format!("({path:?}, include_bytes!({file})),\n"));
        }
    }
    Ok(())
}
